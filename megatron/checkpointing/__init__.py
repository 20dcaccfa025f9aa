"""Saving and resuming a run. `megatron.storage` holds the formats; this says what goes in them."""

from megatron.checkpointing.compatibility import (
    check_checkpoint_args,
    fix_query_key_value_ordering,
    get_checkpoint_version,
    set_checkpoint_version,
)
from megatron.checkpointing.loading import load_checkpoint
from megatron.checkpointing.paths import (
    ensure_directory_exists,
    get_checkpoint_name,
    get_checkpoint_tracker_filename,
)
from megatron.checkpointing.saving import save_checkpoint, wait_for_saves
from megatron.checkpointing.towers import load_biencoder_checkpoint

__all__ = [
    "check_checkpoint_args",
    "ensure_directory_exists",
    "fix_query_key_value_ordering",
    "get_checkpoint_name",
    "get_checkpoint_tracker_filename",
    "get_checkpoint_version",
    "load_biencoder_checkpoint",
    "load_checkpoint",
    "save_checkpoint",
    "set_checkpoint_version",
    "wait_for_saves",
]
