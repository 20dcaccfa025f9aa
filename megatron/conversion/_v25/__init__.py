"""Writing checkpoints that Megatron-LM v2.5 loads. `megatron.storage.legacy` reads them."""
