"""From a training command's flags to a job and its layout, and from a layout back to flags."""

import os
import sys
from argparse import Namespace
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout
from io import StringIO
from math import lcm

from megatron.arguments import parse_args
from megatron.arguments.groups import BERT
from megatron.arguments.parser import read_flags
from megatron.arguments.views import with_changes
from megatron.errors import UsageError
from megatron.model.bert_model import num_token_types
from megatron.mpu.topology import chunks_per_rank
from megatron.planning.job import (
    BertHeads,
    Job,
    Layout,
)
from megatron.runtime.launch import as_first_of
from megatron.tokenizer import build_tokenizer, tokenizer_inputs

_TOKENIZERS = {"gpt": "GPT2BPETokenizer", "bert": "BertWordPieceLowerCase"}
"""The defaults of the two pretraining scripts."""
_USUAL_VOCABULARIES = {
    "GPT2BPETokenizer": (50257, "GPT-2's"),
    "BertWordPieceLowerCase": (30522, "uncased BERT's"),
    "BertWordPieceCase": (28996, "cased BERT's"),
}
OTHER_VOCABULARY = 32000, "Llama 2's"

_UNCOUNTED = (
    "--compile",
    "--distill-teacher",
    "--qat",
    "--mixed-qat",
    "--fp8-format",
    "--async-save",
)

VALUE_FLAGS = {
    "tensor": "--tensor-model-parallel-size",
    "pipeline": "--pipeline-model-parallel-size",
    "context": "--context-parallel-size",
    "cp_comm_type": "--cp-comm-type",
    "expert": "--expert-model-parallel-size",
    "micro_batch": "--micro-batch-size",
    "layers_per_chunk": "--num-layers-per-virtual-pipeline-stage",
    "split": "--pipeline-layers",
    "schedule": "--pipeline-schedule",
    "recompute": "--recompute-granularity",
    "shard_size": "--data-parallel-shard-size",
}
"""By the field of `Layout` that each sets."""
_SWITCHES = {
    "--checkpoint-activations": ("recompute", "full"),
    "--distribute-checkpointed-activations": ("recompute", "full"),
    "--use-distributed-optimizer": ("sharding", "optimizer"),
    "--use-torch-fsdp2": ("sharding", "fsdp"),
    "--sequence-parallel": ("sequence_parallel", True),
    "--optimizer-cpu-offload": ("offload", True),
}


def layout_flags(layout: Layout, besides: Collection[str] = ()) -> list[str]:
    """`besides` names fields of the layout to leave out."""
    words, plain = [], Layout()
    for name, flag in VALUE_FLAGS.items():
        value = getattr(layout, name)
        is_shown = name in ("tensor", "pipeline", "micro_batch") or value != getattr(plain, name)
        if is_shown and name not in besides:
            words += [flag, ",".join(map(str, value)) if isinstance(value, tuple) else str(value)]
    for flag, (name, value) in _SWITCHES.items():
        if name not in (*VALUE_FLAGS, *besides) and getattr(layout, name) == value:
            words.append(flag)
    return words


class Command:
    """A training command as the planner reads it, with the checks that training itself makes.

    `kind` and `vocab_size` are found out if they are None, and `notes` says what was assumed. With
    `ranks`, the command must be one that training takes as it stands on so many.
    """

    def __init__(
        self, argv: Sequence[str], kind: str | None, vocab_size: int | None, ranks: int | None
    ) -> None:
        self.notes: list[str] = []
        line = read_flags(argv)
        as_given, self._given = line.args, line.given
        self._argv, self._kind = list(argv), kind or self._guess_kind(as_given)
        if as_given.tokenizer_type == "NullTokenizer" and vocab_size is not None:
            self._argv += ["--vocab-size", str(vocab_size)]

        ranks, filling = (ranks, []) if ranks else self._smallest_job(as_given)
        with redirect_stdout(sys.stderr):
            args = self._parse(ranks, filling)
            vocab_size = vocab_size or self._find_vocab_size(args)
        args = with_changes(args, padded_vocab_size=vocab_size, trained_vocab_size=vocab_size)
        heads = BertHeads(num_token_types(args), args.bert_binary_head)
        self.job = Job(args, as_given.global_batch_size, heads if self._kind == "bert" else None)
        if uncounted := [flag for flag in _UNCOUNTED if flag in self._given]:
            self.notes.append(f"the predictions are for the run without {' and '.join(uncounted)}.")

        self.layout = Layout.from_args(args)
        field_of = {flag: name for name, flag in VALUE_FLAGS.items()}
        field_of |= {flag: name for flag, (name, _) in _SWITCHES.items()}
        self.layout_given = {flag: name for flag, name in field_of.items() if flag in self._given}
        """The layout's flags that the command has, with the field of `Layout` that each sets."""
        self.fixed = {name: getattr(self.layout, name) for name in self.layout_given.values()}

    def _parse(self, ranks: int, more: Sequence[str] = ()) -> Namespace:
        defaults = {"tokenizer_type": _TOKENIZERS[self._kind], "model_kind": self._kind}
        with as_first_of(ranks):
            return parse_args(defaults=defaults, argv=[*self._argv, *more])

    def _smallest_job(self, args: Namespace) -> tuple[int, list[str]]:
        """Ranks, and flags for what is left to the search, under which the rest can be checked."""
        stages, more = args.pipeline_model_parallel_size, []
        if VALUE_FLAGS["pipeline"] not in self._given:
            length, counts = args.num_layers_per_virtual_pipeline_stage, args.pipeline_layers
            stages = 2 if length else 1
            if isinstance(counts, list):

                def count_on(ranks: int) -> int:
                    chunks = chunks_per_rank(args.num_layers or 1, ranks, length) if length else 1
                    return ranks * chunks

                fitting = (n for n in range(stages, len(counts) + 1) if count_on(n) == len(counts))
                stages = next(fitting, stages)
            more += [VALUE_FLAGS["pipeline"], str(stages)]
        if args.micro_batch_size is None:
            if args.global_batch_size is None:
                raise UsageError(
                    "the command has no batch size.\n"
                    "Add --global-batch-size, and leave out --micro-batch-size to have it chosen."
                )
            more += [VALUE_FLAGS["micro_batch"], "1"]
        replicas = lcm(args.data_parallel_shard_size or 1, args.expert_model_parallel_size)
        ranks = args.tensor_model_parallel_size * stages * lcm(replicas, args.context_parallel_size)
        return max(1, ranks), more

    def accepts(self, layout: Layout) -> bool:
        """Whether training takes the command with this layout's flags, and runs just that."""
        try:
            with redirect_stdout(StringIO()):
                args = self._parse(layout.devices, layout_flags(layout))
        except UsageError:
            return False
        return Layout.from_args(args) == layout

    def _guess_kind(self, args: Namespace) -> str:
        if any(flag.name in self._given for flag in BERT.flags):
            return "bert"
        has_wordpieces = args.tokenizer_type is None and args.vocab_file and not args.merge_file
        if not (has_wordpieces or str(args.tokenizer_type).startswith("Bert")):
            return "gpt"
        self.notes.append("the model is taken for BERT, from its tokenizer. Else add --model gpt.")
        return "bert"

    def _find_vocab_size(self, args: Namespace) -> int:
        inputs = tokenizer_inputs(args.tokenizer_type)
        paths = [getattr(args, name) for name, file in inputs.items() if file is not None]
        if all(path and os.path.exists(path) for path in paths):
            return build_tokenizer(args).vocab_size
        if args.vocab_size:
            return args.vocab_size
        size, whose = _USUAL_VOCABULARIES.get(args.tokenizer_type, OTHER_VOCABULARY)
        absent = next((path for path in paths if path and not os.path.exists(path)), None)
        cause = f"{absent} is not here" if absent else "no tokenizer's files are named"
        self.notes.append(
            f"{cause}, so the vocabulary is assumed to be {whose} {size:,}. "
            "Set it with --vocab-size N."
        )
        return size
