"""The last import of the fork server.

Without it, each rank's collector would touch, and so copy, all of PyTorch's objects.
"""

import gc

gc.freeze()
