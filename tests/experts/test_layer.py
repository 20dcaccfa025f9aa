"""One sparse layer in one process, against its plain form."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron.distributed import GradientBuffer, main_gradient
from megatron.distributed.losses import collecting_losses, sum_by_name
from megatron.kernels import cpp, cpu_flash, cpu_product, deferred_weight_gradients, grouped
from megatron.kernels.quantization import FP8_FORMATS
from megatron.model.block import InitMethods
from megatron.model.blocks import inactive_parameters, layer_parameters, layer_shapes, mlp_of
from megatron.model.moe import finish_global_batch
from megatron.model.stream import Stream
from megatron.mpu.initialization import initialize_weights
from tests.experts.support import plain_sparse_mlp
from tests.model.support import LABELS, batch, config, gpt
from tests.support.jobs import assert_tensors_close
from tests.support.plain_fp8 import fp8_linear

SPARSE = {"num_experts": 8, "moe_ffn_hidden_size": 6, "moe_aux_loss_coeff": 0.5}
DEEPSEEK = {
    "activation": "swiglu",
    "add_bias_linear": False,
    "moe_router_topk": 3,
    "moe_router_score_function": "sigmoid",
    "moe_router_topk_scaling_factor": 2.5,
    "moe_router_num_groups": 4,
    "moe_router_group_topk": 2,
    "moe_router_enable_expert_bias": True,
    "moe_shared_expert_intermediate_size": 10,
}
QWEN = {
    "moe_router_pre_softmax": True,
    "moe_router_load_balancing_type": "aux_loss",
    "moe_shared_expert_intermediate_size": 10,
    "moe_shared_expert_gate": True,
    "moe_z_loss_coeff": 0.1,
}


@pytest.mark.parametrize("lengths", [(5, 5, 5), (5, 1, 3)], ids=["full", "padded"])
@pytest.mark.parametrize("options", [{}, DEEPSEEK, QWEN], ids=["mixtral", "deepseek", "qwen"])
def test_outputs_losses_loads_and_gradients_are_the_plain_forms(options, lengths, monkeypatch):
    threads = 2 if lengths[0] == lengths[1] else 1  # with 2, experts run in pairs
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    sizes = config(**SPARSE, **options)
    layer = mlp_of(sizes).build(0, InitMethods.of(sizes, None, None))
    initialize_weights(layer, seed=1)
    for name, tensor in layer.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(std=0.2)
    if layer.router.expert_bias is not None:
        layer.router.expert_bias[3] = -9  # so that it gets no token
    weights = {name: w.clone().requires_grad_() for name, w in layer.state_dict().items()}
    x, grad = torch.randn(5, 3, 16, requires_grad=True), torch.randn(5, 3, 16)
    real = torch.arange(5) < torch.tensor(lengths)[:, None]
    stream = Stream.of((5, 3), real, False, x.device)

    GradientBuffer(layer.parameters())
    with collecting_losses() as terms, deferred_weight_gradients() as later:
        output, losses = stream.to_grid(layer(stream.from_grid(x), stream)), sum_by_name(terms, {})
        ((output * grad).sum() + sum(losses.values())).backward()
    assert not main_gradient(layer.experts.dense_h_to_4h.weight).any()
    for _, add_gradient in later:
        add_gradient()

    twin = x.detach().requires_grad_()
    outputs, wanted, loads = plain_sparse_mlp(
        sizes, weights, [twin[:n, b] for b, n in enumerate(lengths)]
    )
    expected = torch.nn.utils.rnn.pad_sequence(list(outputs))
    ((expected * grad).sum() + sum(wanted.values())).backward()
    assert_tensors_close(
        {"y": output, "dx": x.grad, **losses}, {"y": expected, "dx": twin.grad, **wanted}
    )
    gradients = {name: main_gradient(weight) for name, weight in layer.named_parameters()}
    assert_tensors_close(gradients, {name: weights[name].grad for name in gradients})
    assert torch.equal(layer.router.load, loads)

    finish_global_batch([layer])
    if (bias := layer.router.expert_bias) is not None:
        moved = weights["router.expert_bias"] + 0.001 * (loads.float().mean() - loads).sign()
        assert loads[3] == 0 and torch.equal(bias, moved)


def load_and_loss(model):
    with collecting_losses() as terms:
        loss = model(*batch(), labels=LABELS).mean()
    if loss.requires_grad:
        with collecting_losses(keep=False):
            loss.backward()
    return model.language_model.encoder.layers[0].mlp.router.load.sum(), len(terms)


def test_recomputation_counts_once_and_an_evaluation_not_at_all():
    assert load_and_loss(gpt(**SPARSE, checkpoint_num_layers=1)) == (2 * LABELS.numel(), 2)
    with torch.no_grad():
        assert load_and_loss(gpt(**SPARSE).eval()) == (0, 2)


def test_the_bias_keeps_its_precision_and_stays_with_a_frozen_router():
    model = gpt(**SPARSE, moe_router_enable_expert_bias=True)
    first, second = (layer.mlp.router for layer in model.language_model.encoder.layers)
    first.expert_bias += 1 + 2**-20
    first.weight.requires_grad_(False)
    load_and_loss(model.to(torch.bfloat16))
    finish_global_batch([model])
    assert first.expert_bias.tolist() == [1 + 2**-20] * 8 and second.expert_bias.any()


def test_the_tables_figures_are_the_modules():
    options = SPARSE | DEEPSEEK | QWEN | {"moe_layer_freq": [0, 1], "add_bias_linear": True}
    model, sizes = gpt(**options), config(**options)
    for number, layer in enumerate(model.language_model.encoder.layers):
        assert layer_shapes(sizes, number) == {n: t.shape for n, t in layer.state_dict().items()}
        assert layer_parameters(sizes, layer=number) == sum(p.numel() for p in layer.parameters())
    assert inactive_parameters(sizes) == sum(p[3:].numel() for p in layer.mlp.experts.parameters())
    assert len(layer.mlp.experts.dense_h_to_4h.weight.unique(dim=0)) == 8

    layer = gpt(**SPARSE | DEEPSEEK).language_model.encoder.layers[0]
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        layer.mlp(torch.randn(1, 1, 16), Stream((1, 1), torch.device("cpu")))
    assert mlp_of(layer.config).flops(12, causal=True) == counter.get_total_flops()


def test_in_fp8_each_expert_rounds_as_a_plain_layer_does():
    torch.manual_seed(0)
    choices = torch.tensor([0, 3, 3, 1, 0, 3, 0, 0])
    sorting, grad = grouped.Sorting(choices.argsort(stable=True), 1), torch.randn(8, 6)
    x, weight = torch.randn(8, 5, requires_grad=True), torch.randn(4, 6, 5, requires_grad=True)
    rows = grouped.groups_for(weight, sorting, choices.bincount(), None, FP8_FORMATS["hybrid"])
    ours = grouped.grouped_linear(x, weight, None, rows, quantization=FP8_FORMATS["hybrid"])
    plain = torch.cat([fp8_linear(x[choices == n], weight[n], None) for n in (0, 1, 3)])
    results = ((y, *torch.autograd.grad(y, (x, weight), grad)) for y in (ours, plain))
    assert_tensors_close(*(dict(enumerate(each)) for each in results))


@pytest.fixture(scope="module")
def own_kernel():
    if not (cpu_flash.lanes() and cpp.has_compiler()):
        pytest.skip("needs AVX2 and g++")
    cpu_product.load()
    yield
    cpu_product.unload()


@pytest.mark.slow
def test_the_cpus_own_kernel_is_exact_and_the_same_on_any_number_of_threads(
    own_kernel, monkeypatch
):
    """One group takes several chunks, one is empty, one has a single row, and no side is even."""
    torch.manual_seed(0)
    choices = torch.stack([torch.zeros(801).long(), torch.randint(3, 5, (801,))], 1)
    choices[400, 1] = 2
    sorting = grouped.Sorting(choices.flatten().argsort(stable=True), 2)
    shapes = {"x": (801, 267), "up": (5, 37, 267), "down": (5, 267, 37), "scales": (1602,)}
    values, grad = {name: torch.randn(s) for name, s in shapes.items()}, torch.randn(801, 267)

    def results(dtype, threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        inputs = {name: x.to(dtype, copy=True).requires_grad_() for name, x in values.items()}
        x, up, down, scales = inputs.values()
        rows = grouped.groups_for(up, sorting, choices.flatten().bincount())
        assert isinstance(rows, grouped._InCpp) == (dtype == torch.float32)
        inner = grouped.grouped_linear(x, up, None, rows, None, 0.5)
        output = grouped.grouped_linear(inner, down, None, rows, scales, 0.5)
        output.backward(grad.to(dtype))
        return {name: x.grad for name, x in inputs.items()} | {"y": output}

    alone = results(torch.float32, 1)
    assert_tensors_close(alone, results(torch.float64, 1), 2e-6)
    for threads in (2, 6, 7):
        assert_tensors_close(results(torch.float32, threads), alone, 0)
