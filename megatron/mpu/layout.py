"""Which global ranks form each group. Pure arithmetic, with no processes."""

from dataclasses import dataclass

import numpy as np

from megatron.errors import UsageError


@dataclass(frozen=True)
class Layout:
    """`global rank = (pipeline rank * data + data rank) * tensor + tensor rank`.

    Tensor ranks talk the most, so they are neighbours, and share a host where they can.
    """

    tensor: int
    pipeline: int
    data: int

    @classmethod
    def of_world(cls, world_size: int, tensor: int, pipeline: int) -> "Layout":
        if min(tensor, pipeline) < 1 or world_size % (tensor * pipeline):
            raise UsageError(
                f"tensor size {tensor} x pipeline size {pipeline} does not divide "
                f"the job's {world_size} ranks."
            )
        return cls(tensor, pipeline, world_size // (tensor * pipeline))

    def groups(self) -> dict[str, list[list[int]]]:
        """Every group of each kind, as global ranks."""
        shape = self.pipeline, self.data, self.tensor
        grid = np.arange(np.prod(shape)).reshape(shape)
        pipelines = grid.reshape(self.pipeline, -1).T.tolist()
        return {
            "tensor": grid.reshape(-1, self.tensor).tolist(),
            "pipeline": pipelines,
            "data": grid.transpose(0, 2, 1).reshape(-1, self.data).tolist(),
            "model": grid.transpose(1, 0, 2).reshape(self.data, -1).tolist(),
            "embedding": [sorted({ranks[0], ranks[-1]}) for ranks in pipelines],
        }

    def shard_groups(self, size: int) -> dict[str, list[list[int]]]:
        """The data groups cut into runs of `size`, and the ranks at one place in their runs."""
        runs = np.array(self.groups()["data"]).reshape(-1, self.data // size, size)
        return {
            "shard": runs.reshape(-1, size).tolist(),
            "shard copies": runs.transpose(0, 2, 1).reshape(-1, self.data // size).tolist(),
        }
