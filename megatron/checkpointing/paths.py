"""The names of a checkpoint's files."""

from pathlib import Path

from megatron import mpu, storage


def shard_file(shard: int = 0) -> str:
    """The file of this rank's part of the model, within an iteration's folder."""
    folder = f"mp_rank_{mpu.get_tensor_model_parallel_rank():02d}"
    if mpu.get_pipeline_model_parallel_world_size() > 1:
        folder += f"_{mpu.get_pipeline_model_parallel_rank():03d}"
    return f"{folder}/shard_{shard:05d}.safetensors"


def get_checkpoint_name(checkpoints_path: str | Path, iteration: int, release: bool = False) -> str:
    """The file that holds this rank's part of a save: v2.5's if there is one, and else ours."""
    ours = storage.iteration_folder(checkpoints_path, iteration, release) / shard_file()
    theirs = ours.with_name("model_optim_rng.pt")
    return str(theirs if theirs.exists() else ours)


def get_checkpoint_tracker_filename(checkpoints_path: str | Path) -> str:
    return str(storage.tracker_path(checkpoints_path))


def ensure_directory_exists(filename: str | Path) -> None:
    """Make the folder that `filename` is in."""
    Path(filename).parent.mkdir(parents=True, exist_ok=True)
