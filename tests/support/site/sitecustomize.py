"""For the tests' fresh processes. Collecting so seldom saves a fifth of importing PyTorch."""

import gc

gc.set_threshold(100_000)
