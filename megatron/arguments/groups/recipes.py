"""Flags that change what a model is trained towards."""

from megatron.arguments.flag import Group

RECIPES = Group("Distillation and quantization", ())
