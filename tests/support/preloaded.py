"""What the fork server imports once, so that no rank has to."""

import gc
from importlib import import_module

for name in (
    "megatron.training",
    "pretrain_gpt",
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
):
    import_module(name)

gc.freeze()  # or each rank's collector would touch, and so copy, all of PyTorch's objects
