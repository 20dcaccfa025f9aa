"""Starting `torch.distributed`, under any launcher or none."""

import atexit
import os
import sys

import torch.distributed as dist

from megatron.errors import UsageError
from megatron.launch import Launch


def connect(launch: Launch, backend: str) -> dist.Store:
    """Make the default process group, and return the store through which the ranks met."""
    if launch.local_world_size == launch.world_size:
        # gloo listens on the address of the host's name, which on laptops often leads nowhere.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # One process needs no port, so any number of such jobs can share a host.
    store = dist.HashStore() if launch.world_size == 1 else _shared_store(launch)
    dist.init_process_group(backend, store=store, rank=launch.rank, world_size=launch.world_size)
    atexit.register(_disconnect)
    return store


def _shared_store(launch: Launch) -> dist.Store:
    os.environ["MASTER_ADDR"] = launch.master_addr
    os.environ["MASTER_PORT"] = str(launch.master_port)
    try:
        store, _, _ = next(dist.rendezvous("env://", launch.rank, launch.world_size))
    except dist.DistError as error:
        raise UsageError(
            f"the {launch.world_size} ranks could not meet at {launch.master_addr}:"
            f"{launch.master_port}: {str(error).splitlines()[0]}\n"
            "Check that all ranks were started, and that MASTER_PORT is free on MASTER_ADDR."
        ) from None
    # torchrun's store outlives a restart, with the addresses of ranks that are gone.
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
