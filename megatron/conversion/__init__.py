"""Checkpoints from one format to another, in one process that holds a few tensors at a time.

A reader turns a format into `Contents`, and a `Writer` turns `Contents` into a format.
"""

from megatron.conversion._contents import Contents, read_contents
from megatron.conversion._huggingface.reader import HuggingFaceCheckpoint
from megatron.conversion._huggingface.repository import is_huggingface
from megatron.conversion._huggingface.writer import HuggingFaceWriter
from megatron.conversion._native import NativeWriter
from megatron.conversion._output import Writer, save
from megatron.conversion._state_dict import StateDictWriter, export_state_dict
from megatron.conversion._v25.layout import V25Layout
from megatron.conversion._v25.writer import V25Writer

__all__ = [
    "Contents",
    "HuggingFaceCheckpoint",
    "HuggingFaceWriter",
    "NativeWriter",
    "StateDictWriter",
    "V25Layout",
    "V25Writer",
    "Writer",
    "export_state_dict",
    "is_huggingface",
    "read_contents",
    "save",
]
