"""Values that follow from the flags, from the launcher, and from what a run learns as it starts.

Other packages change `args` through these functions, or work on a copy from `with_changes`.
"""

import math
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import torch

from megatron.arguments.run_checks import check_training_args, lr_schedule_lengths
from megatron.microbatches import build_num_microbatches_calculator, iterations_for_samples
from megatron.mpu.topology import Topology, chunks_per_rank
from megatron.runtime.console import print_rank_0
from megatron.runtime.launch import current_launch
from megatron.tokenizer import Tokenizer


def derive_values(args: Namespace) -> None:
    """Add the derived attributes. Divisions round down here, and are checked afterwards."""
    args.rank, args.world_size = rank_and_world_size()
    stages, counts = args.pipeline_model_parallel_size, args.pipeline_layers
    per_sample = args.tensor_model_parallel_size * stages * args.context_parallel_size
    args.data_parallel_size = args.world_size // per_sample
    args.virtual_pipeline_model_parallel_size = None
    if chunk := args.num_layers_per_virtual_pipeline_stage:
        args.virtual_pipeline_model_parallel_size = chunks_per_rank(args.num_layers, stages, chunk)
    elif isinstance(counts, list) and len(counts) > stages:
        args.virtual_pipeline_model_parallel_size = len(counts) // stages

    _fill(args, "global_batch_size", args.micro_batch_size * args.data_parallel_size)
    if (hidden := args.hidden_size) is not None:
        # A gated MLP has three matrices, so it is narrower for the same number of weights.
        gated_width = max(1, 8 * hidden // 3 // 64) * 64
        _fill(args, "ffn_hidden_size", gated_width if args.swiglu or args.geglu else 4 * hidden)
        if args.num_attention_heads is not None:
            _fill(args, "kv_channels", hidden // args.num_attention_heads)
    if args.multi_latent_attention:
        args.kv_channels, args.qk_layernorm = args.qk_head_dim + args.qk_pos_emb_head_dim, True
    _fill(args, "seq_length", args.encoder_seq_length)
    _fill(args, "encoder_seq_length", args.seq_length)
    _fill(args, "dataloader_type", "single")
    _fill(args, "padded_vocab_size", None)
    _fill(args, "trained_vocab_size", None)
    args.consumed_train_samples = args.consumed_valid_samples = 0

    args.params_dtype = torch.float16 if args.fp16 else torch.float32
    if args.bf16:
        args.params_dtype, args.accumulate_allreduce_grads_in_fp32 = torch.bfloat16, True
    if args.accumulate_allreduce_grads_in_fp32:
        args.use_contiguous_buffers_in_ddp = True


def _fill(args: Namespace, name: str, value: Any) -> None:
    if getattr(args, name, None) is None:
        setattr(args, name, value)


def topology_of(args: Namespace) -> Topology:
    """The job's grid of ranks, before any state is sharded."""
    return Topology.of_world(
        args.world_size,
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.context_parallel_size,
        args.expert_model_parallel_size,
    )


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    launch = current_launch()
    return launch.rank, launch.world_size


def derive_local_rank(args: Namespace) -> None:
    _fill(args, "local_rank", current_launch().local_rank)


def derive_from_tokenizer(args: Namespace, tokenizer: Tokenizer | None) -> None:
    """Only the rows of real tokens are trained, unless the padding is to count too."""
    if tokenizer is not None and args.mask_padded_vocab:
        args.trained_vocab_size = tokenizer.vocab_size


def update_train_iters(args: Namespace) -> None:
    """Derive `args.train_iters` for a run whose length is given in samples."""
    if not args.train_iters:
        derive_last_iteration(args, 0, 0)
        print_rank_0(f"> {args.train_samples} samples are {args.train_iters} iterations")


def derive_last_iteration(args: Namespace, iteration: int, consumed_samples: int) -> None:
    """Count the steps that are left, since those so far may have had another batch size."""
    if args.train_samples is not None:
        calculator = build_num_microbatches_calculator(args)
        left = iterations_for_samples(calculator, args.train_samples, consumed_samples)
        args.train_iters = iteration + left


def derive_schedule(args: Namespace) -> tuple[float, int]:
    """Check and complete a run's lengths. Returns the ends of warm-up and decay, in samples."""
    check_training_args(args)
    if args.train_samples is None:
        _fill(args, "lr_decay_iters", args.train_iters)
    else:
        update_train_iters(args)
        _fill(args, "lr_decay_samples", args.train_samples)
    return lr_schedule_lengths(args)


def wsd_decay_samples(args: Namespace) -> float | None:
    """The length of WSD's decay, if a flag sets it. The run's lengths must have been derived."""
    if args.lr_wsd_decay_fraction:
        warmup, decay = lr_schedule_lengths(args)
        return min(args.lr_wsd_decay_fraction * decay, decay - warmup)
    if args.lr_wsd_decay_iters:
        return args.lr_wsd_decay_iters * args.global_batch_size
    return args.lr_wsd_decay_samples


def derive_length_from_epochs(args: Namespace, samples_per_epoch: int) -> None:
    """Turn `--train-epochs` into `--train-samples`, and the schedule's lengths with it."""
    args.train_samples = math.floor(Fraction(str(args.train_epochs)) * samples_per_epoch)
    if args.lr_warmup_iters:
        args.lr_warmup_samples = args.lr_warmup_iters * args.global_batch_size
    if args.lr_decay_iters:
        args.lr_decay_samples = args.lr_decay_iters * args.global_batch_size
    print_rank_0(
        f"> --train-epochs {args.train_epochs:g} of {samples_per_epoch:,} samples each "
        f"is --train-samples {args.train_samples}"
    )


@contextmanager
def data_seed(args: Namespace, seed: int) -> Iterator[None]:
    """Put the seed of the data in `args.seed`, which is where data providers look for it."""
    run_seed, args.seed = args.seed, seed
    try:
        yield
    finally:
        args.seed = run_seed
