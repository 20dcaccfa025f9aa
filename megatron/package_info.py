"""The distribution's name, version and extras. `setup.py` reads them here."""

__package_name__ = "megatron-anywhere"
__version__ = "0.1.0"
__description__ = "Megatron-style pretraining that runs anywhere, with one loss on every layout"

OLDEST_TORCH = "2.11"

EXTRAS = {
    "harness": ("lm_eval", "0.4.13"),
    "hdf5": ("h5py", "3.10"),
    "http": ("aiohttp", "3.9"),
    "mlflow": ("mlflow", "3"),
    "parquet": ("pyarrow", "15"),
    "plot": ("matplotlib", "3.8"),
    "transformers": ("transformers", "5.3"),
    "wandb": ("wandb", "0.32"),
}
"""Each extra's package, which is imported by the same name, and its oldest release that will do."""
