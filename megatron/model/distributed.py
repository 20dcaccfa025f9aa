"""The data-parallel wrapper of a model chunk."""

from torch import nn

from megatron.distributed import GradientBuffer, broadcast_from_first_replica
from megatron.model.module import ModuleWrapper


class DistributedDataParallel(ModuleWrapper):
    """Keeps the replicas of `module` equal: the same first weights, and averaged gradients.

    Gradients are always summed in one contiguous fp32 buffer, which is what the two options asked
    for in v2.5. PyTorch's class of this name cannot stand in, because it never sees the gradients
    that our linear layers add to that buffer.
    """

    def __init__(
        self,
        module: nn.Module,
        accumulate_allreduce_grads_in_fp32: bool = True,
        use_contiguous_buffers: bool = True,
    ) -> None:
        super().__init__(module)
        broadcast_from_first_replica(module)
        self.gradients = GradientBuffer(module.parameters())

    def allreduce_gradients(self) -> None:
        self.gradients.average_over_replicas()

    def zero_grad_buffer(self) -> None:
        self.gradients.zero()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.zero_grad_buffer()
