import torch.distributed as dist

from megatron import mpu


def connect(tensor=1, pipeline=1, chunks=None):
    """In a rank: make this layout's groups, in place of any others, and with no global flags."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    dist.barrier()
    mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(tensor, pipeline, chunks)


def own(whole, axis):
    """This tensor rank's slice."""
    size = mpu.get_tensor_model_parallel_world_size()
    return whole.chunk(size, axis)[mpu.get_tensor_model_parallel_rank()]
