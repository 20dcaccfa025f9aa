"""The transformer's layers, and a stage's stack of them."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron import kernels, mpu
from megatron.distributed.losses import scaling_losses
from megatron.errors import UsageError
from megatron.model.attention import KeyValue, Past, Positions
from megatron.model.block import Block, InitMethods
from megatron.model.blocks import attention_of, layer_counts, mlp_of
from megatron.model.config import BlockBuilder, TransformerConfig
from megatron.model.layers import Dropout
from megatron.model.norms import scale_tied_logits, stream_norm
from megatron.model.residual import sum_with_norm, with_norm
from megatron.model.stream import Stream
from megatron.mpu import groups, mappings
from megatron.mpu.layers import build_block, needs_all_tokens, needs_whole_sequences
from megatron.mpu.topology import stage_layers


class ParallelTransformerLayer(nn.Module):
    """Normalizes each branch's input, its output or both, or with `post_norm` each sum."""

    is_self_contained = True
    """Its weights are read only while it is being called."""

    def __init__(self, config: TransformerConfig, init: InitMethods, number: int) -> None:
        super().__init__()
        self.config, self.number, self.plain_blocks = config, number, set[str]()
        self.input_layernorm = self._norm("input_layernorm")
        self.self_attention = self._build(
            "self_attention", config.attention, attention_of(config, number), init
        )
        if "self_attention" in self.plain_blocks and config.rotates(number):
            _check_takes_positions(self.self_attention)
        self.attention_output_layernorm = self._norm("attention_output_layernorm")
        self.attention_output_dropout = Dropout(config.hidden_dropout, f"{number}.attention")
        self.post_attention_layernorm = self._norm("post_attention_layernorm")
        self.mlp = self._build("mlp", config.mlp, mlp_of(config, number), init)
        self.mlp_output_layernorm = self._norm("mlp_output_layernorm")
        self.mlp_output_dropout = Dropout(config.hidden_dropout, f"{number}.mlp")
        self.post_mlp_layernorm = self._norm("post_mlp_layernorm")

    def _norm(self, name: str) -> nn.Module:
        return stream_norm(self.config) if name in self.config.layer_norms else nn.Identity()

    def _build(
        self, name: str, own: BlockBuilder | None, entry: Block, init: InitMethods
    ) -> nn.Module:
        if own is not None:
            return self._plain(name, partial(own, self.config, self.number))
        build = partial(entry.build, self.number, init)
        return build() if entry.is_parallel else self._plain(name, build)

    def _plain(self, name: str, build: Callable[[], nn.Module]) -> nn.Module:
        """A block that knows nothing of the stream or of the tensor ranks."""
        self.plain_blocks.add(name)
        config, is_mlp = self.config, name == "mlp"
        place, is_split = f"layers.{self.number}.{name}", is_mlp and config.sequence_parallel
        return build_block(build, config.seed, place, is_split, context_parallel=is_mlp)

    def __setattr__(self, name: str, value: Any) -> None:
        """An MLP that a script assigns to a finished layer is run as one given by `mlp=` is."""
        if name == "mlp" and value is not getattr(self, name, value):
            self.config = replace(self.config, mlp=lambda config, layer: value)
            self._plain(name, lambda: value)
        super().__setattr__(name, value)

    def forward(
        self, x: Tensor, positions: Positions, past: Past | None = None
    ) -> tuple[Tensor, KeyValue | None]:
        stream, dropout = positions.output, self.attention_output_dropout
        norm = self.post_attention_layernorm
        if self.config.post_norm:
            attended, present = self._attend(x, positions, past)
            _, x = sum_with_norm(positions.narrowed(x), attended, dropout, stream, norm)
            fed, dropout = self._feed_forward(x, stream), self.mlp_output_dropout
            return sum_with_norm(x, fed, dropout, stream, self.post_mlp_layernorm)[1], present
        x, normed = with_norm(x, self.input_layernorm)
        attended, present = self._attend(normed, positions, past)
        x = positions.narrowed(self._residual(x, normed))
        attended = self.attention_output_layernorm(attended)
        if self.config.parallel_residual:
            x, normed = with_norm(x, norm)
            x = dropout(attended, stream, residual=x)
        else:
            x, normed = sum_with_norm(x, attended, dropout, stream, norm)
        fed = self.mlp_output_layernorm(self._feed_forward(normed, stream))
        return self.mlp_output_dropout(fed, stream, residual=self._residual(x, normed)), present

    def _residual(self, x: Tensor, normed: Tensor) -> Tensor:
        return normed.to(x.dtype) if self.config.apply_residual_connection_post_layernorm else x

    def _attend(
        self, x: Tensor, positions: Positions, past: Past | None
    ) -> tuple[Tensor, KeyValue | None]:
        if "self_attention" in self.plain_blocks:
            return kernels.uncompiled(_call_attention, self.self_attention, x, positions), None
        return self.self_attention(x, positions, past)

    def _feed_forward(self, x: Tensor, stream: Stream) -> Tensor:
        if "mlp" in self.plain_blocks:
            return kernels.uncompiled(_call_mlp, self.mlp, x, stream)
        if getattr(self.mlp, "takes_stream", False):
            return kernels.uncompiled(self.mlp, x, stream)
        return self.mlp(x)


def _takes_positions(attention: nn.Module) -> bool:
    return "position_ids" in inspect.signature(attention.forward).parameters


def _check_takes_positions(attention: nn.Module) -> None:
    if not _takes_positions(attention):
        raise UsageError(
            f"--position-embedding-type rope leaves the positions to {type(attention).__name__}, "
            "which takes none.\nGive its forward() a parameter position_ids and apply rotary "
            "embeddings there, or add --position-embedding-type learned_absolute."
        )


def _call_attention(attention: nn.Module, x: Tensor, positions: Positions) -> Tensor:
    """A plain attention gets whole sequences `[s, b, h]`, the same on all ranks of a stage."""
    stream, keywords = positions.stream, {}
    grid = stream.all_positions(stream.leave(x))
    if _takes_positions(attention):
        keywords["position_ids"] = stream.all_positions(positions.ids, 1)
    mask = positions.mask.as_tensor(len(grid), grid.device)
    return positions.output.enter(stream.own_positions(_checked(attention, grid, mask, **keywords)))


def _call_mlp(mlp: nn.Module, x: Tensor, stream: Stream) -> Tensor:
    """A plain MLP gets real tokens only, so that a mean over them is the same on every layout."""
    if (whole := stream.whole) is not None and needs_whole_sequences(mlp):
        output = _call_mlp(mlp, whole.enter(stream.all_positions(stream.leave(x))), whole)
        return stream.enter(stream.own_positions(whole.leave(output)))
    with scaling_losses(stream.context_weight):
        return _on_own_positions(mlp, x, stream)


def _on_own_positions(mlp: nn.Module, x: Tensor, stream: Stream) -> Tensor:
    ranks = mpu.get_tensor_model_parallel_world_size() if stream.split else 1
    real = ranks * len(x) - stream.spare_rows
    if ranks == 1 or needs_all_tokens(mlp):
        whole = mappings.gather_sequence(x) if stream.split else x
        output = _on_first_rows(mlp, whole, real)
        return mappings.scatter_sequence(output) if stream.split else output
    if any(getattr(module, "sequence_parallel", False) for module in mlp.modules()):
        return _on_all_rows(mlp, x, stream, ranks)
    own = min(max(real - mpu.get_tensor_model_parallel_rank() * len(x), 0), len(x))
    with scaling_losses(own / max(real, 1), is_partial=True):
        return _on_first_rows(mlp, x, own)


def _on_all_rows(mlp: nn.Module, x: Tensor, stream: Stream, ranks: int) -> Tensor:
    """An MLP's own collectives need as many rows on every rank, so it gets the spare ones too."""
    with scaling_losses(1 / ranks, is_partial=True) as terms:
        output = _checked(mlp, x)
    if terms and stream.spare_rows:
        raise UsageError(
            f"{type(mlp).__name__} calls add_loss() on tokens padded for the tensor ranks.\n"
            "Build its layers without sequence_parallel=True, or remove --sequence-parallel."
        )
    return output


def _on_first_rows(mlp: nn.Module, x: Tensor, rows: int) -> Tensor:
    if rows == len(x):
        return _checked(mlp, x)
    with scaling_losses(rows > 0):
        return F.pad(_checked(mlp, x[:rows]), (0, 0, 0, 0, 0, len(x) - rows))


def _checked(block: nn.Module, x: Tensor, *inputs: Tensor, **keywords: Tensor) -> Tensor:
    output = block(x, *inputs, **keywords)
    if not isinstance(output, Tensor) or output.shape != x.shape:
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise UsageError(
            f"{type(block).__name__} was given {list(x.shape)}, and returned {found}.\n"
            "A block must return one tensor of its input's shape."
        )
    return output


class StageLayers(nn.ModuleList):
    """Layers numbered from 0, as in v2.5, that know their numbers in the whole model."""

    first = 0

    def global_name(self, name: str) -> str:
        return str(self.first + int(name))


class ParallelTransformer(nn.Module):
    """The current stage's layers, and on the last stage the final norm. Works on a `Stream`."""

    def __init__(
        self, config: TransformerConfig, init: InitMethods, post_process: bool, causal: bool
    ) -> None:
        super().__init__()
        self.config = config
        self.layer_counts = layer_counts(config, causal, groups.topology())
        numbers = stage_layers(self.layer_counts, groups.get_stage())
        self.layers = StageLayers(ParallelTransformerLayer(config, init, n) for n in numbers)
        self.layers.first = numbers.start
        has_norm = post_process and not config.post_norm
        self.final_layernorm = stream_norm(config) if has_norm else nn.Identity()
        if causal and has_norm:  # BERT's head has a norm of its own before the logits
            scale_tied_logits(self.final_layernorm, config)
        elif causal and config.post_norm and config.num_layers - 1 in numbers:
            scale_tied_logits(
                self.get_submodule(f"layers.{len(numbers) - 1}.post_mlp_layernorm"), config
            )

    def forward(self, x: Tensor, positions: Positions) -> Tensor:
        calls, together = self._calls(positions), self.config.checkpoint_num_layers
        if together is None or not torch.is_grad_enabled():
            return self.final_layernorm(_run(calls, x))
        # Under sequence parallelism the inputs are slices already.
        distribute = self.config.distribute_checkpointed_activations and not positions.stream.split
        for start in range(0, len(calls), together):
            segment = partial(_run, calls[start : start + together])
            x = mpu.checkpoint(segment, x, distribute=distribute)
        return self.final_layernorm(x)

    def forward_with_cache(
        self, x: Tensor, positions: Positions, pasts: Sequence[Past] | None
    ) -> tuple[Tensor, list[KeyValue]]:
        """Attend to `pasts` as well, and return them with the new positions added."""
        if self.config.attention or not attention_of(self.config).is_parallel:
            raise UsageError(
                "the model has an attention of its own, which keeps no cache of keys and values.\n"
                "Generate with cache=False."
            )
        presents = []
        for index, (layer, own_positions) in enumerate(self._calls(positions)):
            x, present = layer(x, own_positions, None if pasts is None else pasts[index])
            presents.append(present)
        return self.final_layernorm(x), presents

    def _calls(self, positions: Positions) -> list[tuple[nn.Module, Positions]]:
        """Each layer with its positions. Only the model's last layer drops tokens."""
        last = self.config.num_layers - 1
        numbers = range(self.layers.first, self.layers.first + len(self.layers))
        each = zip(numbers, self.layers, positions.for_layers(self.config, numbers), strict=True)
        return [
            (layer, own if number == last else replace(own, output=own.stream))
            for number, layer, own in each
        ]


def _run(calls: Sequence[tuple[nn.Module, Positions]], x: Tensor) -> Tensor:
    for layer, positions in calls:
        x = layer(x, positions)[0]
    return x
