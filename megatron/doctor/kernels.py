"""Every kernel on this rank's device, against its plain form in float64 on the CPU.

To add one, give it a line in `CASES`.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron import kernels
from megatron.distributed import GradientBuffer, main_gradient
from megatron.doctor import Report, raise_problems
from megatron.kernels import AttentionMask, Regularizers, VocabShard
from megatron.kernels.distillation import TeacherOutput, linear_distillation
from megatron.kernels.grouped import Sorting, grouped_linear, groups_for
from megatron.kernels.masks import causal_mask
from megatron.kernels.quantization import FP8_FORMATS, Int8
from megatron.runtime import device

# Of the largest error, as a share of the largest element.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.float16: 5e-3}
# More than one block of queries, and a vocabulary with padding.
_LENGTH, _WIDTH, _VOCABULARY, _ROWS = 160, 64, 250, 256
_SHARD = VocabShard(0, _VOCABULARY)

Normal = Callable[..., Tensor]
"""Given sizes, returns normal random numbers on the CPU, of the type that is being checked."""


class Case(NamedTuple):
    tuned: Callable[..., Tensor]
    plain: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    """Both functions get these, and the gradient of each is compared too."""
    is_inference: bool = False


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    hidden: Tensor | None,
    dropout: Tensor | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """The textbook form. `dropout` is the scaled mask by which the probabilities are multiplied."""
    scores = query @ key.mT / query.shape[-1] ** 0.5
    if soft_cap is not None:
        scores = soft_cap * (scores / soft_cap).tanh()
    if hidden is not None:
        # v2.5's score is finite, so a query that sees nothing averages all values.
        scores = scores.masked_fill(hidden, -10000.0)
    probabilities = scores.softmax(-1)
    return (probabilities if dropout is None else probabilities * dropout) @ value


def _attention(
    draw: Normal,
    kind: str,
    key_heads: int = 4,
    window: tuple[int, int] | None = None,
    soft_cap: float | None = None,
) -> Case:
    positions = torch.arange(_LENGTH)
    ahead = positions - positions[:, None]
    documents = torch.stack([positions // 7, positions // 130])
    real = positions < torch.tensor([[_LENGTH], [_LENGTH // 2 if kind == "padding" else _LENGTH]])
    hidden = {
        "causal": ahead > 0,
        "documents": (ahead > 0) | (documents[:, None, :, None] != documents[:, None, None, :]),
        "padding": ~real[:, None, None],
        "any": draw(2, 1, _LENGTH, _LENGTH) > 0,
    }[kind]

    def tuned(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        where = query.device
        if kind == "padding":
            mask = AttentionMask.of_padding(real.to(where))
        elif kind == "any":
            mask = AttentionMask.of(hidden.to(where), _LENGTH)
        else:
            given = causal_mask(_LENGTH, where, documents if kind == "documents" else None)
            mask = AttentionMask.of(given, _LENGTH)
        output = kernels.attention(query, key, value, mask.within(window), 0, 0, soft_cap=soft_cap)
        return output * real[:, None, :, None].to(where)

    def twin(query: Tensor, *others: Tensor) -> Tensor:
        key, value = (x.repeat_interleave(4 // key_heads, 1) for x in others)
        unseen = hidden if window is None else hidden | (ahead < -window[0]) | (ahead > window[1])
        return plain_attention(query, key, value, unseen, None, soft_cap) * real[:, None, :, None]

    return Case(tuned, twin, [draw(2, n, _LENGTH, _WIDTH) for n in (4, key_heads, key_heads)])


def _one_query(draw: Normal) -> Case:
    return Case(
        lambda q, k, v: kernels.attention(q, k, v, AttentionMask(), 0.0, 0),
        lambda q, k, v: plain_attention(q, k, v, None),
        [draw(2, 4, 1, _WIDTH), draw(2, 1, _LENGTH, _WIDTH), draw(2, 1, _LENGTH, _WIDTH)],
        is_inference=True,
    )


def _attention_dropout(draw: Normal) -> Case:
    def tuned(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return kernels.attention(query, key, value, AttentionMask(), 0.25, 5)

    # Equal scores and one-hot values show the mask that this seed gives.
    inputs = [draw(2, 2, _WIDTH, _WIDTH) for _ in "qkv"]
    one_hot = torch.eye(_WIDTH, dtype=inputs[0].dtype).repeat(2, 2, 1, 1).to(device.current())
    keep = _kept(tuned(*(x.requires_grad_() for x in (one_hot * 0, one_hot * 0, one_hot))))
    return Case(tuned, lambda q, k, v: plain_attention(q, k, v, None, keep), inputs)


def _dropout(draw: Normal) -> Case:
    inputs = [draw(_LENGTH, _WIDTH), draw(_LENGTH, _WIDTH)]
    ones = torch.ones_like(inputs[0]).to(device.current())
    keep = _kept(kernels.dropout_add(ones, None, 0.25, 5))
    return Case(lambda x, y: kernels.dropout_add(x, y, 0.25, 5), lambda x, y: x * keep + y, inputs)


def _kept(dropped: Tensor) -> Tensor:
    """The scaled mask of a dropout of a quarter."""
    keep = (dropped.detach().cpu() > 0).double()
    if abs(keep.mean() - 0.75) > 0.03:
        raise ValueError(f"it keeps {keep.mean():.0%} of the elements, and not 75%")
    return keep / 0.75


def _int8(draw: Normal) -> Case:
    def off_the_grid(*shape: int) -> Tensor:
        """With a scale of 1/128, and far from the ties at which devices may round differently."""
        steps = (draw(*shape) * 8).round().clamp(-30, 30) + 0.25
        return steps.index_fill(1, torch.tensor([0]), 127) / 128

    return Case(
        lambda x, weight: kernels.linear(x, weight, quantization=Int8()),
        lambda x, weight: F.linear(
            *(t + (t * 128).round().div(128).sub(t).detach() for t in (x, weight))
        ),
        [off_the_grid(_LENGTH, _WIDTH), off_the_grid(_ROWS, _WIDTH)],
    )


def _experts(draw: Normal) -> Case:
    """Two choices for each token, among five experts of which one is never chosen."""
    choices = torch.tensor([[0, 4], [3, 1], [4, 3]])[torch.arange(_LENGTH) % 7 % 3]

    def tuned(x: Tensor, up: Tensor, down: Tensor, weights: Tensor) -> Tensor:
        flat, counts = choices.flatten(), choices.flatten().bincount().to(x.device)
        sorting = Sorting(flat.argsort(stable=True).to(x.device), 2)
        groups, scales = groups_for(up, sorting, counts), weights.flatten().float()[sorting.order]
        return grouped_linear(grouped_linear(x, up, None, groups), down, None, groups, scales)

    def twin(x: Tensor, up: Tensor, down: Tensor, weights: Tensor) -> Tensor:
        outputs = torch.einsum("th,efh,egf->teg", x, up, down)
        return (outputs.take_along_dim(choices[..., None], 1) * weights[..., None]).sum(1)

    shapes = (_LENGTH, _WIDTH), (5, 32, _WIDTH), (5, _WIDTH, 32), (_LENGTH, 2)
    return Case(tuned, twin, [draw(*shape) for shape in shapes])


def _ids(beside: Tensor) -> Tensor:
    return (torch.arange(_LENGTH) * 15 % _VOCABULARY).to(beside.device)


def _loss(logits: Tensor, smoothing: float = 0.0, z_loss: float = 0.0) -> Tensor:
    real = logits[:, :_VOCABULARY]
    loss = F.cross_entropy(real, _ids(real), reduction="none", label_smoothing=smoothing)
    return loss + z_loss * real.logsumexp(-1).square()


def _output_layer(draw: Normal, regularizers: Regularizers, cap: float | None = None) -> Case:
    def tuned(x: Tensor, weight: Tensor) -> Tensor:
        return kernels.linear_cross_entropy(x, weight, _ids(x), _SHARD, regularizers, soft_cap=cap)[
            0
        ]

    def twin(x: Tensor, weight: Tensor) -> Tensor:
        logits = x @ weight.T
        return _loss(cap * (logits / cap).tanh() if cap else logits, *regularizers)

    return Case(tuned, twin, [draw(_LENGTH, _WIDTH), draw(_ROWS, _WIDTH) / 8])


def _distillation(draw: Normal) -> Case:
    teacher = _SHARD.mask_padding_(draw(_LENGTH, _ROWS))

    def tuned(x: Tensor, weight: Tensor) -> Tensor:
        lesson = TeacherOutput(teacher.to(x.device), 0.5, 2.0)
        return linear_distillation(x, weight, _ids(x), lesson, _SHARD, Regularizers()).loss

    def twin(x: Tensor, weight: Tensor) -> Tensor:
        ours, its = (
            (t[:, :_VOCABULARY] / 2).log_softmax(-1) for t in (x @ weight.T, teacher.double())
        )
        return 0.5 * _loss(x @ weight.T) + 0.5 * 2**2 * (its.exp() * (its - ours)).sum(-1)

    return Case(tuned, twin, [draw(_LENGTH, _WIDTH), draw(_ROWS, _WIDTH) / 8])


def _fp8(draw: Normal) -> Case:
    def plain(*operands: Tensor) -> Tensor:
        """The inputs are FP8 numbers already, which leaves the output's gradient to round."""
        output = F.linear(*operands)
        output.register_hook(lambda grad: grad.to(torch.float8_e5m2).to(grad.dtype))
        return output

    inputs = [draw(_LENGTH, _WIDTH), draw(_ROWS, _WIDTH)]
    fp8 = partial(kernels.linear, quantization=FP8_FORMATS["hybrid"])
    return Case(fp8, plain, [x.to(torch.float8_e4m3fn).to(x.dtype) for x in inputs])


CASES: dict[str, Callable[[Normal], Case]] = {
    "causal attention": partial(_attention, kind="causal"),
    "grouped-query attention": partial(_attention, kind="causal", key_heads=2),
    "attention within documents": partial(_attention, kind="documents"),
    "attention within a window": partial(_attention, kind="causal", window=(40, 0)),
    "attention with a soft cap": partial(_attention, kind="documents", soft_cap=2.0),
    "attention with padding": partial(_attention, kind="padding"),
    "attention with any mask": partial(_attention, kind="any"),
    "attention with dropout": _attention_dropout,
    "attention of one query": _one_query,
    "linear": lambda draw: Case(
        kernels.linear, F.linear, [draw(256, 256), draw(512, 256), draw(512)]
    ),
    "linear in generation": lambda draw: Case(
        kernels.linear, F.linear, [draw(2, 512), draw(1024, 512), draw(1024)], is_inference=True
    ),
    "linear in int8": _int8,
    "linear in FP8": _fp8,
    "experts": _experts,
    "embedding": lambda draw: Case(
        lambda w: kernels.embedding(_ids(w), w), lambda w: w[_ids(w)], [draw(_ROWS, _WIDTH)]
    ),
    "cross_entropy": lambda draw: Case(
        lambda x: kernels.cross_entropy(x, _ids(x), _SHARD), _loss, [draw(_LENGTH, _VOCABULARY)]
    ),
    "linear_cross_entropy": partial(_output_layer, regularizers=Regularizers()),
    "label smoothing and z-loss": partial(_output_layer, regularizers=Regularizers(0.1, 0.01)),
    "soft cap": partial(_output_layer, regularizers=Regularizers(), cap=2.0),
    "distillation": _distillation,
    "dropout_add": _dropout,
    "gelu_tanh": lambda draw: Case(
        kernels.gelu_tanh, partial(F.gelu, approximate="tanh"), [draw(256, 256)]
    ),
    "squared_relu": lambda draw: Case(
        kernels.squared_relu, lambda x: x.relu().square(), [draw(256, 256)]
    ),
    "layer_norm": lambda draw: Case(
        lambda x, weight, bias: kernels.layer_norm(x, weight, bias, 1e-5),
        lambda x, weight, bias: F.layer_norm(x, [_WIDTH], weight, bias, 1e-5),
        [draw(_LENGTH, _WIDTH), draw(_WIDTH), draw(_WIDTH)],
    ),
    "rms_norm": lambda draw: Case(
        lambda x, weight: kernels.rms_norm(x, weight, 1e-5),
        lambda x, weight: x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight,
        [draw(_LENGTH, _WIDTH), draw(_WIDTH)],
    ),
    "rms_norm without a weight": lambda draw: Case(
        lambda x: kernels.rms_norm(x, None, 1e-5),
        lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt(),
        [draw(_LENGTH, _WIDTH)],
    ),
    "squared_norms": lambda draw: Case(
        lambda x: kernels.squared_norms([x]),
        lambda x: x.square().sum()[None],
        [draw(_LENGTH, _WIDTH)],
        is_inference=True,
    ),
}
# A GPU compiles these for each type, which takes too long to do twice.
_COMPILED = {"attention within documents"}


def check_kernels(report: Report, half: torch.dtype) -> bool:
    """In fp32 and in the 16-bit type `half`."""
    problems = []
    cases = {n: make for n, make in CASES.items() if make is not _fp8 or device.has_fp8_products()}
    with warnings.catch_warnings(record=True) as caught:
        for name, make in cases.items():
            # FP8's hardware sums with fewer bits than fp32 has.
            for dtype in [half] if name in _COMPILED or make is _fp8 else [torch.float32, half]:
                if problem := _problem(make, dtype):
                    problems.append(f"{name} in {_spelled(dtype)}: {problem}")
    slower = [str(each.message) for each in caught if "slower kernel" in str(each.message)]

    def judge(findings: list[str]) -> str:
        remedy = "On some ranks only, suspect their hardware. On all, report it with this table."
        raise_problems(findings, remedy)
        types = f"float32 and {_spelled(half)}"
        return "\n".join([f"{len(cases)} agree with their plain forms, in {types}", *slower[:1]])

    return report.check("kernels", "\n".join(problems), judge)


def _problem(make: Callable[[Normal], Case], dtype: torch.dtype) -> str | None:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    try:
        case = make(draw)
        ours = [x.to(device.current(), copy=True).requires_grad_() for x in case.inputs]
        theirs = [x.double().requires_grad_() for x in case.inputs]
        GradientBuffer(ours)  # some kernels add their gradients to that, as they do in training
        with torch.inference_mode(case.is_inference):
            output = case.tuned(*ours)
        expected = case.plain(*theirs)
        pairs: dict[str, tuple[Tensor, Any]] = {"the result": (output, expected)}
        if not case.is_inference:
            grad = draw(*expected.shape)
            output.backward(grad.to(output))
            expected.backward(grad.double())
            for number, (x, twin) in enumerate(zip(ours, theirs, strict=True), 1):
                pairs[f"the gradient of input {number}"] = main_gradient(x), twin.grad
        for what, (actual, wanted) in pairs.items():
            error = (actual.detach().cpu().double() - wanted).abs().max() / wanted.abs().max()
            if not error <= _TOLERANCES[dtype]:
                return f"{what} is off by {error:.1e} of its largest element"
    except Exception as error:  # whatever stops one kernel, the others are still worth checking
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return None


def _spelled(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
