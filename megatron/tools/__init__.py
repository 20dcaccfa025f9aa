"""The command-line tools. Each has a `main(argv)`, run by `tools/NAME.py` and `megatron NAME`."""
