"""A frozen teacher that runs beside each of a student's stages.

The teacher is cut into as many stages as the student, and split over the same tensor ranks. Its
hidden states travel with the student's, so every schedule serves both, and the last stage has both
sets of logits for its part of the vocabulary.
"""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from megatron import mpu, storage
from megatron.arguments.differences import SETTINGS, STRUCTURE
from megatron.arguments.groups import DEFAULTS
from megatron.arguments.stored import model_flags
from megatron.arguments.views import with_changes
from megatron.checkpointing.compatibility import has_another_vocabulary
from megatron.checkpointing.weights import load_targets, read_weights
from megatron.distributed.collectives import from_rank
from megatron.distributed.losses import collecting_losses
from megatron.errors import UsageError
from megatron.kernels import Regularizers
from megatron.kernels.distillation import TeacherOutput
from megatron.model import BertModel, GPTModel
from megatron.model.config import MODEL_SIZES, TransformerConfig
from megatron.model.language_model import ModelWithOutputLayer as Model
from megatron.model.module import unwrapped
from megatron.model.names import TITLES, WORD_EMBEDDINGS, model_kind, rows_of
from megatron.mpu import groups
from megatron.mpu.initialization import build_deferred, on_device
from megatron.mpu.layers import (
    vocab_parallel_distillation,
    vocab_parallel_logits,
    vocab_parallel_output_loss_and_hits,
)
from megatron.pipeline.microbatch import ForwardStepFunc, loss_of
from megatron.reductions import WeightedMean
from megatron.run.state import RunState
from megatron.runtime import device
from megatron.runtime.console import print_rank_0
from megatron.storage.adapters import merged
from megatron.storage.folders import find_save, newest_phase, tracker_path
from megatron.tokenizer.base import MIX_REMEDY, difference_in_use, identity_in

_KINDS = {GPTModel.forward: "gpt", BertModel.forward: "bert"}


class _LossParts:
    """The cross-entropy and the divergence, each averaged over tokens as the job's loss is.

    Only the job knows its mask, but the gradient of each token's loss shows what that token counts
    for. So the backward pass fills the two metrics in place.
    """

    def __init__(self, where: torch.device) -> None:
        self._sums = torch.zeros(3, device=where)
        self.means = WeightedMean(0, 0), WeightedMean(0, 0)
        for mean, total in zip(self.means, self._sums, strict=False):
            mean.total, mean.weight = total, self._sums[2]

    def follow(self, losses: Tensor, *parts: Tensor) -> None:
        def add(weights: Tensor) -> None:
            self._sums += torch.stack([*((weights * part).sum() for part in parts), weights.sum()])

        if losses.requires_grad:
            losses.register_hook(add)


class Distillation:
    """From now on, the losses that `student` returns in training are those of distillation.

    The teacher is no submodule of the student, so optimizers and checkpoints never meet it.
    """

    def __init__(self, student: Model, teacher: Model, alpha: float, temperature: float) -> None:
        self.teacher, self.alpha, self.temperature = teacher, alpha, temperature
        self.parts: _LossParts | None = None
        """Where the next losses report their parts."""
        self._teacher_output: Tensor | None = None
        """The teacher's result on this stage: its hidden states, or on the last its logits."""
        teacher.output_loss, student.output_loss = self._keep_logits, self._loss
        student.register_forward_pre_hook(self._run_teacher, with_kwargs=True)
        student.register_forward_hook(self._pass_on)

    def _run_teacher(self, student: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._teacher_output = None
        if not (student.training and torch.is_grad_enabled()):
            return
        if not student.pre_process:
            own, teachers = student.language_model.input_tensor
            student.set_input_tensor(own)
            self.teacher.set_input_tensor(teachers)
        with torch.no_grad(), collecting_losses(keep=False):
            output = self.teacher(*inputs, **keywords)
        self.teacher.set_input_tensor(None)
        if not student.post_process:
            self._teacher_output = output.detach()
        elif self._teacher_output is None:
            raise UsageError(
                "distillation changes the losses that the model returns, and the script computes "
                "its own from the logits.\nCall the model with the labels."
            )

    def _pass_on(self, student: Any, inputs: Any, output: Any) -> Any:
        teachers, self._teacher_output = self._teacher_output, None
        return output if teachers is None or student.post_process else (output, teachers)

    def _keep_logits(
        self,
        hidden: Tensor,
        weight: Tensor,
        target: Tensor,
        vocab_size: int,
        regularizers: Regularizers,
        bias: Tensor | None,
        soft_cap: float | None,
    ) -> tuple[Tensor, Tensor]:
        """Takes the place of the teacher's loss, which nobody reads."""
        self._teacher_output = vocab_parallel_logits(hidden, weight, bias, vocab_size, soft_cap)
        return torch.zeros_like(target, dtype=torch.float32), torch.zeros_like(target).bool()

    def _loss(self, *inputs: Any) -> tuple[Tensor, Tensor]:
        if self._teacher_output is None:
            return vocab_parallel_output_loss_and_hits(*inputs)
        teacher = TeacherOutput(self._teacher_output, self.alpha, self.temperature)
        losses, hits, *parts = vocab_parallel_distillation(teacher, *inputs)
        if self.parts is not None:
            self.parts.follow(losses, *parts)
        return losses, hits


def logging_parts(step: ForwardStepFunc, data_iterator: Any, model: nn.Module) -> Any:
    """The job's forward step, which also logs the two parts of the loss."""
    if not (model.training and mpu.is_pipeline_last_stage()):
        return step(data_iterator, model)
    parts = unwrapped(model).distillation.parts = _LossParts(device.current())
    output, result = loss_of(step(data_iterator, model))
    logged = dict(result.logged or {"loss": result.loss})
    logged["cross entropy"], logged["kl divergence"] = parts.means
    return output, lambda _: result._replace(logged=logged)


def load_teacher(run: RunState, students: Sequence[Any]) -> list[Model]:
    """A frozen chunk for each of the student's. All ranks call this together."""
    args, student = run.args, students[0]
    if (kind := _KINDS.get(type(student).forward)) is None:
        raise UsageError(
            f"--distill-teacher can teach a GPTModel or a BertModel, and this script trains "
            f"{type(student).__name__}.\nRemove the flag."
        )
    with _refusing_damage(), _open(run) as checkpoint:
        flags = _flags(checkpoint, kind, args)
        _check_vocabulary(checkpoint, student, run)
        _check_sizes(flags, student, args)
        teachers = []
        for number, chunk in enumerate(students):
            groups.select_chunk(number)
            teachers.append(_frozen(partial(_build, flags, chunk), args.use_torch_fsdp2))
        read_weights(checkpoint, load_targets(teachers), from_masters=False)
    run.saves.distill_teacher_save = checkpoint.folder.resolve().name
    print_rank_0(
        f"> the teacher is {checkpoint.folder}: {flags.num_layers} layers of {flags.hidden_size}"
    )
    return teachers


@contextmanager
def _refusing_damage() -> Iterator[None]:
    """There is no falling back on an older save, which would be another teacher."""
    try:
        yield
    except storage.DamagedCheckpointError as error:
        raise storage.DamagedCheckpointError(
            f"{str(error).splitlines()[0]}\n"
            "Restore it from a copy, or give --distill-teacher the folder of another save."
        ) from None


def _open(run: RunState) -> storage.Checkpoint:
    args, root = run.args, newest_phase(run.args.distill_teacher)
    folder = from_rank(0, find_save(Path(root)))  # its run may be saving still
    if folder and (name := run.saves.distill_teacher_save):
        folder = folder.resolve().with_name(name)  # a restart keeps the teacher that it had
    checkpoint = folder and storage.open_checkpoint(folder)
    if not checkpoint:
        raise UsageError(
            f"--distill-teacher {args.distill_teacher} holds no checkpoint.\n"
            f"Name the folder that has {tracker_path('').name}. A Hugging Face model must "
            "be imported first, with `megatron convert-checkpoint`."
        )
    if args.save and Path(args.save).resolve() == checkpoint.folder.resolve().parent:
        raise UsageError(
            f"--save {args.save} holds the teacher, which the student's saves would displace.\n"
            "Save to another folder."
        )
    return merged(checkpoint)


def _flags(checkpoint: storage.Checkpoint, kind: str, args: Namespace) -> Namespace:
    """The run's precision and layout, with the teacher's architecture."""
    if (theirs := model_kind(checkpoint.shapes)) != kind:
        raise UsageError(
            f"the teacher in {checkpoint.folder} is {TITLES[theirs]}, and the student is "
            f"{TITLES[kind]}.\nChoose a teacher of the student's kind."
        )
    if checkpoint.metadata.get("has_own_blocks"):
        raise UsageError(
            f"the teacher in {checkpoint.folder} has a block that its script built, and its flags "
            "do not describe.\nChoose a teacher whose blocks are entries of the tables."
        )
    saved = model_flags(checkpoint)
    if not saved.keys() >= set(MODEL_SIZES):
        raise UsageError(
            f"the teacher in {checkpoint.folder} does not record its sizes.\n"
            "Load it with its flags, and save it again."
        )
    own = {name: DEFAULTS[name] for name in (*STRUCTURE, *SETTINGS)} | saved
    own["ffn_hidden_size"] = own["ffn_hidden_size"] or 4 * own["hidden_size"]
    own["kv_channels"] = own["kv_channels"] or own["hidden_size"] // own["num_attention_heads"]
    own["fp32_residual_connection"] = args.fp32_residual_connection and not own["post_norm"]
    own |= {"seq_length": args.seq_length, "pipeline_layers": None, "use_mup": False}
    return with_changes(args, **own)


def _check_vocabulary(checkpoint: storage.Checkpoint, student: Model, run: RunState) -> None:
    ours = None if run.tokenizer is None else run.tokenizer.vocab_size
    rows = rows_of(checkpoint.shapes, WORD_EMBEDDINGS)
    theirs = checkpoint.metadata.get("tokenizer_size") or min(rows, ours or rows)
    if ours != theirs or has_another_vocabulary(run, Namespace(**checkpoint.metadata["args"])):
        raise UsageError(
            f"the teacher in {checkpoint.folder} has another tokenizer than this run: "
            + (f"{theirs} tokens, not {ours}" if ours != theirs else "its ids mean other tokens")
            + ".\nPreprocess the data and train with the teacher's tokenizer."
        )
    trained, given = (
        identity_in(checkpoint.metadata["args"]),
        run.tokenizer and run.tokenizer.identity,
    )
    if given and (difference := difference_in_use(trained, given)):
        raise UsageError(
            f"the teacher in {checkpoint.folder} and this run tokenize in two ways: "
            f"{difference}.\n{MIX_REMEDY}"
        )
    if student.vocab_size not in (ours, rows):
        raise UsageError(
            f"the student's softmax has {student.vocab_size} rows, and the teacher's {rows}.\n"
            "Remove --no-mask-padded-vocab."
        )


def _check_sizes(flags: Namespace, student: Model, args: Namespace) -> None:
    if flags.max_position_embeddings < (args.seq_length or 0):
        raise UsageError(
            f"the teacher has {flags.max_position_embeddings} positions, and --seq-length is "
            f"{args.seq_length}.\nLower --seq-length."
        )
    heads = flags.num_query_groups if flags.group_query_attention else flags.num_attention_heads
    if heads % (ranks := args.tensor_model_parallel_size) or flags.ffn_hidden_size % ranks:
        raise UsageError(
            f"--tensor-model-parallel-size {ranks} does not divide the teacher's {heads} key "
            f"heads and its MLP's {flags.ffn_hidden_size} features.\nChoose a size that does."
        )
    latents = (flags.q_lora_rank or 0) + flags.kv_lora_rank + flags.qk_pos_emb_head_dim
    for axis, count, things in (
        ("expert", flags.num_experts, "experts"),
        ("tensor", flags.moe_ffn_hidden_size, "features in an expert"),
        ("tensor", flags.moe_shared_expert_intermediate_size, "features in the shared expert"),
        ("tensor", latents * flags.multi_latent_attention, "latent features"),
    ):
        if (count or 0) % (size := groups.get_size(axis)):
            raise UsageError(
                f"--{axis}-model-parallel-size {size} does not divide the teacher's {count} "
                f"{things}.\nChoose a size that does."
            )
    own_heads = flags.num_attention_heads // ranks
    if args.cp_comm_type == "a2a" and own_heads % args.context_parallel_size:
        raise UsageError(
            f"--cp-comm-type a2a cannot share out the teacher's {own_heads} heads among "
            f"{args.context_parallel_size} context ranks.\nUse --cp-comm-type all_gather."
        )
    if isinstance(student, BertModel) and student.num_tokentypes > max(flags.num_token_types, 1):
        raise UsageError(
            f"the student has {student.num_tokentypes} token types, and the teacher "
            f"{flags.num_token_types}.\nGive the student no more, with --num-token-types."
        )


def _build(flags: Namespace, student: Model) -> Model:
    options: dict[str, Any] = {
        "config": TransformerConfig.from_args(flags),
        "pre_process": student.pre_process,
        "post_process": student.post_process,
    }
    if isinstance(student, BertModel):
        return BertModel(flags.num_token_types, flags.bert_binary_head, **options)
    return GPTModel(**options)


def _frozen(build: Any, sharded: bool) -> Any:
    teacher = on_device(build_deferred(build) if sharded else build())
    teacher.eval().requires_grad_(False)
    if sharded:
        from megatron.distributed import fsdp  # slow to import

        fsdp.shard(teacher, calls_every_layer=True)
        teacher.register_forward_hook(_forget_order)
    return teacher


def _forget_order(teacher: Any, *unused: Any) -> None:
    """FSDP lists each forward call until a backward pass, which the teacher never has."""
    order = teacher._get_fsdp_state()._comm_ctx.post_forward_order
    while order:
        order.pop()._post_forward_indices.clear()
