"""Linear layers, the word embedding, and the output layer and loss, split over the tensor ranks.

A layer draws its weight when it is made. A model that names its weights passes
`perform_initialization=False` and calls `initialize_weights` on the whole instead. A user's module
takes the place of such layers through `build_block`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.init import xavier_normal_

from megatron import kernels
from megatron.errors import UsageError
from megatron.kernels.distillation import Distilled, TeacherOutput, linear_distillation
from megatron.kernels.quantization import Quantization
from megatron.mpu import mappings, random
from megatron.mpu.groups import get_rank, get_size
from megatron.mpu.initialization import InitMethod, device_for_named_weights, draw_whole
from megatron.mpu.specs import set_tensor_model_parallel_attributes, spec_of
from megatron.mpu.topology import divide
from megatron.runtime import device
from megatron.runtime.fallback import global_args


def _zeros(
    shape: list[int],
    dtype: torch.dtype | None,
    split_axis: int | None = None,
    stride: int = 1,
    drawn_by_name: bool = False,
) -> nn.Parameter:
    """This rank's part of a parameter whose whole has `shape`."""
    if split_axis is not None:
        shape[split_axis] = divide(shape[split_axis], get_size("tensor"))
    dtype = dtype or getattr(global_args(), "params_dtype", None)
    where = device_for_named_weights() if drawn_by_name else device.for_parameters()
    parameter = nn.Parameter(torch.zeros(shape, dtype=dtype, device=where))
    if split_axis is not None:
        set_tensor_model_parallel_attributes(parameter, True, split_axis, stride)
    return parameter


class VocabParallelEmbedding(nn.Module):
    """An embedding whose rows are split. Every rank gets the whole result.

    Rows from `vocab_size` on are padding: they stay zero, and no checkpoint holds them.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        init_method: InitMethod = xavier_normal_,
        *,
        vocab_size: int | None = None,
        params_dtype: torch.dtype | None = None,
        perform_initialization: bool = True,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.vocab_size = num_embeddings if vocab_size is None else vocab_size
        self.init_method, self.drawn_by_name = init_method, not perform_initialization
        shape = [num_embeddings, embedding_dim]
        self.weight = _zeros(shape, params_dtype, 0, drawn_by_name=self.drawn_by_name)
        spec = spec_of(self.weight)
        spec.role, spec.unpadded_rows = "embedding", self.vocab_size
        self.num_embeddings_per_partition = len(self.weight)
        self.vocab_start_index = get_rank("tensor") * len(self.weight)
        self.vocab_end_index = self.vocab_start_index + len(self.weight)
        if perform_initialization:
            draw_whole(self.weight, init_method)

    def forward(self, input_: Tensor) -> Tensor:
        self._check_ids(input_)
        if len(self.weight) == self.num_embeddings:
            return kernels.embedding(input_, self.weight)
        elsewhere = (input_ < self.vocab_start_index) | (input_ >= self.vocab_end_index)
        rows = (input_ - self.vocab_start_index).masked_fill(elsewhere, 0)
        own = kernels.embedding(rows, self.weight).masked_fill(elsewhere[..., None], 0)
        return mappings.reduce_from_tensor_model_parallel_region(own)

    def _check_ids(self, ids: Tensor) -> None:
        """An id that no rank holds would otherwise be embedded as zeros, silently."""
        outside = (ids < 0) | (ids >= self.vocab_size)
        if ids.device.type != "cpu":
            torch._assert_async(~outside.any(), "a token id is outside the vocabulary")
        elif outside.any():
            raise UsageError(
                f"token id {int(ids[outside][0])} is outside the vocabulary of {self.vocab_size}.\n"
                "Use the tokenizer that made the data, or --no-mask-padded-vocab if the ids of "
                "padding rows are meant to be used."
            )


class ColumnParallelLinear(nn.Module):
    """`x Wᵀ + b`, with the output features split. Returns `(output, bias if it was not added)`.

    With `sequence_parallel`, the input is this rank's slice of the first axis, and no more is kept.
    """

    quantization: Quantization | None = None

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: InitMethod = xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        skip_bias_add: bool = False,
        *,
        params_dtype: torch.dtype | None = None,
        perform_initialization: bool = True,
        sequence_parallel: bool = False,
    ) -> None:
        super().__init__()
        self.sequence_parallel = sequence_parallel
        self.input_size, self.output_size = input_size, output_size
        self.gather_output, self.skip_bias_add = gather_output, skip_bias_add
        self.init_method, self.drawn_by_name = init_method, not perform_initialization
        self.weight = _zeros([output_size, input_size], params_dtype, 0, stride, self.drawn_by_name)
        self.bias = _zeros([output_size], params_dtype, 0, stride) if bias else None
        self.output_size_per_partition = len(self.weight)
        whole = draw_whole(self.weight, init_method) if perform_initialization else None
        self.master_weight = whole if keep_master_weight_for_test else None

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        added, returned = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        exchange = mappings.input_exchange(self.sequence_parallel)
        output = kernels.linear(input_, self.weight, added, exchange, self.quantization)
        if self.gather_output:
            output = mappings.gather_from_tensor_model_parallel_region(output)
        return output, returned


class RowParallelLinear(nn.Module):
    """`x Wᵀ + b`, with the input features split. Returns `(output, bias if it was not added)`.

    With `sequence_parallel`, the output is this rank's slice of the first axis.
    """

    quantization: Quantization | None = None

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: InitMethod = xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        skip_bias_add: bool = False,
        *,
        params_dtype: torch.dtype | None = None,
        perform_initialization: bool = True,
        sequence_parallel: bool = False,
    ) -> None:
        super().__init__()
        self.sequence_parallel = sequence_parallel
        self.input_size, self.output_size = input_size, output_size
        self.input_is_parallel, self.skip_bias_add = input_is_parallel, skip_bias_add
        self.init_method, self.drawn_by_name = init_method, not perform_initialization
        self.weight = _zeros([output_size, input_size], params_dtype, 1, stride, self.drawn_by_name)
        self.bias = _zeros([output_size], params_dtype) if bias else None
        self.input_size_per_partition = self.weight.shape[1]
        whole = draw_whole(self.weight, init_method) if perform_initialization else None
        self.master_weight = whole if keep_master_weight_for_test else None

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        bias: Tensor | None = self.bias
        added, returned = (None, bias) if self.skip_bias_add else (bias, None)
        if self.input_size_per_partition == self.input_size:
            return kernels.linear(
                input_, self.weight, added, quantization=self.quantization
            ), returned
        if not self.input_is_parallel:
            input_ = mappings.scatter_to_tensor_model_parallel_region(input_)
        if added is not None and get_rank("tensor") > 0:
            # Zeros with the bias's gradient, which every rank then gets whole, with no collective.
            added = added - added.detach()
        outputs = mappings.input_exchange(self.sequence_parallel)
        output = kernels.linear(
            input_, self.weight, added, quantization=self.quantization, outputs=outputs
        )
        if returned is not None and self.sequence_parallel:
            returned = mappings.copy_to_tensor_model_parallel_region(returned)
        return output, returned


def build_block(
    build: Callable[[], nn.Module],
    seed: int,
    name: str,
    sequence_parallel: bool = False,
    context_parallel: bool = False,
) -> nn.Module:
    """A user's module for the place `name` in a model, made to give one result on every layout.

    Its first values and its dropout come from seeds of that name. With `sequence_parallel` it is
    called on this rank's tokens, so the gradients of its plain parameters are summed over the
    tensor ranks. If it `needs_all_tokens`, its caller gathers them, and nothing is summed. With
    `context_parallel` it gets this context rank's tokens, unless it `needs_whole_sequences`.
    """
    seed = random.derive_seed(seed, name)
    with random.host_generators_seeded(seed), device.seeded(seed):
        block = build()
    if not isinstance(block, nn.Module):
        raise UsageError(
            f"the function that builds {name} returned {type(block).__name__}.\n"
            "It must return a new torch.nn.Module for each layer."
        )
    sees_pieces = context_parallel and get_size("context") > 1 and not needs_whole_sequences(block)
    sees_a_part = sequence_parallel and get_size("tensor") > 1 and not needs_all_tokens(block)
    for owner in block.modules():
        for parameter in owner.parameters(recurse=False):
            spec = spec_of(parameter)
            spec.has_own_init = not getattr(owner, "drawn_by_name", False)
            if sees_a_part and spec.split_axis is None and not _knows_of_split(owner):
                spec.summed_over = ("tensor",)
    refusal = None
    if (sees_a_part or sees_pieces) and not any(map(_knows_of_split, block.modules())):
        flag = "--sequence-parallel" if sees_a_part else "--context-parallel-size"
        refusal = (
            f"{name} draws random numbers, and under {flag} it sees only a part of "
            "the tokens, so they would not be those of one process.\nUse an nn.Dropout module, or "
            f"set needs_all_tokens = True in {type(block).__name__}."
        )
    # Ranks with the same tokens must draw the same mask, and ranks with others another.
    part = sees_a_part * get_rank("tensor")
    part += get_size("tensor") * get_rank("context") if sees_pieces else 0
    draws = random.SiteGenerator(f"{name} {part}", refusal)
    block.register_forward_pre_hook(partial(kernels.uncompiled, draws.enter), prepend=True)
    block.register_forward_hook(partial(kernels.uncompiled, draws.leave))
    return block


def _knows_of_split(module: nn.Module) -> bool:
    """Whether this is one of our layers, built for a part of the tokens. It does its own sums."""
    if isinstance(module, ColumnParallelLinear | RowParallelLinear):
        return module.sequence_parallel
    return getattr(module, "split_input", False)


def needs_all_tokens(block: Any) -> bool:
    """Split weights need one input on all ranks, and a dropout mask is drawn for all tokens.

    A block may say so itself, in an attribute of this name. The first answer stays there, since the
    specs of the block's parameters follow from it.
    """
    if not hasattr(block, "needs_all_tokens"):
        is_split = any(spec_of(p).split_axis is not None for p in block.parameters())
        block.needs_all_tokens = needs_whole_sequences(block) or (
            is_split and not any(map(_knows_of_split, block.modules()))
        )
    return block.needs_all_tokens


def needs_whole_sequences(block: Any) -> bool:
    """The same for the context ranks, which split no weights."""
    if not hasattr(block, "needs_whole_sequences"):
        parts = list(block.modules())
        has_dropout = any(isinstance(part, nn.Dropout) and part.p > 0 for part in parts)
        default = has_dropout and not any(map(_knows_of_split, parts))
        block.needs_whole_sequences = getattr(block, "needs_all_tokens", default)
    return block.needs_whole_sequences


def _shard(width: int, vocab_size: int | None = None) -> kernels.VocabShard:
    start = get_rank("tensor") * width
    real = width if vocab_size is None else min(max(vocab_size - start, 0), width)
    return kernels.VocabShard(start, real, mappings.stack_across_tensor_ranks)


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    vocab_size: int | None = None,
) -> Tensor:
    """The fp32 loss of each token, from logits `[..., vocabulary / ranks]` and targets `[...]`.

    A target outside the vocabulary, such as -1, gives a finite loss for a mask to remove. Smoothing
    leaves out the padding from `vocab_size` on, which for the run's own vocabulary is known.
    """
    width, args = vocab_parallel_logits.shape[-1], global_args()
    columns, is_unknown = width * get_size("tensor"), label_smoothing and vocab_size is None
    if is_unknown and args is not None and args.padded_vocab_size == columns:
        vocab_size = args.trained_vocab_size
    shard, regularizers = _shard(width, vocab_size), kernels.Regularizers(label_smoothing)
    return kernels.cross_entropy(vocab_parallel_logits, target, shard, regularizers)


def vocab_parallel_output_loss_and_hits(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    vocab_size: int | None = None,
    regularizers: kernels.Regularizers | None = None,
    bias: Tensor | None = None,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The same loss from hidden states `[..., h]`, fused with the output layer `weight`, and
    whether no token has a larger logit than the target."""
    shard, regularizers = _shard(len(weight), vocab_size), regularizers or kernels.Regularizers()
    return kernels.linear_cross_entropy(
        hidden, weight, target, shard, regularizers, bias, mappings.input_exchange(), soft_cap
    )


def vocab_parallel_distillation(
    teacher: TeacherOutput,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    vocab_size: int,
    regularizers: kernels.Regularizers,
    bias: Tensor | None = None,
    soft_cap: float | None = None,
) -> Distilled:
    """That loss, mixed with the divergence from a teacher whose logits are split alike."""
    shard = _shard(len(weight), vocab_size)
    return linear_distillation(
        hidden,
        weight,
        target,
        teacher,
        shard,
        regularizers,
        bias,
        mappings.input_exchange(),
        soft_cap,
    )


def vocab_parallel_logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    vocab_size: int | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """This rank's logits. Those of padding rows, from `vocab_size` on, give no probability."""
    logits = kernels.linear(hidden, weight, bias, mappings.input_exchange())
    if soft_cap is not None:
        logits = logits.div(soft_cap).tanh_() * soft_cap
    return _shard(len(weight), vocab_size).mask_padding_(logits)
