"""The loss of a trained model on every token of a text. `tools/evaluate.py` is its command."""
