"""Reading the checkpoints of Megatron-LM v2.5 and the releases before it."""
