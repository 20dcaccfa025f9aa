"""`python -m megatron COMMAND`, which is also what `torchrun -m megatron COMMAND` runs."""

from megatron.cli import main

if __name__ == "__main__":
    main()
