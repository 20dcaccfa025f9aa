"""The distribution's name and version. `setup.py` reads them here."""

__package_name__ = "megatron-anywhere"
__version__ = "0.1.0"
__description__ = "Megatron-style pretraining that runs anywhere, with one loss on every layout"
