"""The kinds of layer, attention and mask, with v2.5's names and values."""

from enum import Enum


class LayerType(Enum):
    encoder = 1
    decoder = 2


class AttnType(Enum):
    self_attn = 1
    cross_attn = 2


class AttnMaskType(Enum):
    padding = 1
    causal = 2
