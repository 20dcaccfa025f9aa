"""Speed and memory beside other trainers. Run `python -m benchmarks --help` in the checkout."""
