"""Files in v2.5's other forms and those of its predecessors, made up here."""

import argparse
import pickle
import sys
import types
import zipfile
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
import torch

from megatron import storage
from megatron.errors import UsageError
from megatron.model.names import flatten_model_state
from megatron.storage.v25 import reorder_query_key_value
from megatron.storage.v25.torch_file import load_file
from tests.storage.helpers import assert_same, read, read_all, save_legacy, unzipped

WORDS = "language_model.embedding.word_embeddings.weight"
QKV = "language_model.encoder.layers.0.self_attention.query_key_value"
NORM = "language_model.encoder.final_layernorm.weight"


def values(*shape, start=0):
    return torch.arange(start, start + torch.Size(shape).numel()).view(shape).float()


def in_old_order(tensor, version, heads, parts=3):
    channels = len(tensor) // (heads * parts)
    h, p, c = range(heads), range(parts), range(channels)
    order = {
        0: [(head, part, channel) for part, head, channel in product(p, h, c)],
        1: [(head, part, channel) for head, channel, part in product(h, c, p)],
    }.get(version, product(h, p, c))
    return tensor[[(head * parts + part) * channels + channel for head, part, channel in order]]


def adam(decayed, undecayed, **group):
    """State whose `exp_avg` is the given tensor plus 1, under numbers in no particular order."""
    state = {id(x): {"exp_avg": x + 1, "exp_avg_sq": x + 2} for x in [*undecayed, *decayed]}
    groups = [
        {"betas": (0.9, 0.99), "params": list(map(id, tensors)), **group}
        for tensors in (decayed, undecayed)
    ]
    return {"state": state, "param_groups": groups}


@pytest.mark.parametrize(("version", "parts"), list(product([0, 1.0, 2.0, 3.0], [2, 3])))
def test_reordering(version, parts):
    for tensor in (values(20 * parts, 2), values(20 * parts)):
        old = in_old_order(tensor, version, 4, parts)
        assert_same(reorder_query_key_value(old, version, 4, parts), tensor)


def test_reordering_refuses_what_it_cannot_know(tmp_path):
    with pytest.raises(UsageError, match=r"version 1\.5"):
        reorder_query_key_value(values(12), 1.5, 2)
    with pytest.raises(UsageError, match="3 parts of 5 heads"):
        reorder_query_key_value(values(12), 0, 5)
    save_legacy(tmp_path, {"00": {"model": {"w": values(1)}, "checkpoint_version": 0.5}})
    with pytest.raises(UsageError, match=r"version 0\.5"):
        storage.open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("version", "zipped", "inner", "masters"),
    [
        pytest.param(0, False, "optimizer_state_dict", "fp32_from_fp16", marks=unzipped),
        (0, True, "optimizer_state_dict", "fp32_from_fp16"),
        (1.0, True, "optimizer_state_dict", "fp32_from_fp16"),
        (3.0, True, "optimizer", "fp32_from_fp16_params"),
    ],
)
def test_half_precision_on_two_tensor_ranks(tmp_path, version, zipped, inner, masters):
    full = {WORDS: values(6, 2), f"{QKV}.weight": values(24, 2), f"{QKV}.bias": values(24)}
    full[NORM] = values(2)
    scaler = {"scale": torch.tensor([512.0]), "growth_tracker": 3, "hysteresis_tracker": -1}
    ranks = {}
    for rank in range(2):
        words, weight, bias = (x.chunk(2)[rank] for x in list(full.values())[:3])
        weight, bias = in_old_order(weight, version, 2), in_old_order(bias, version, 2)
        groups = [[words, weight], [bias, full[NORM]]]
        copies = [[(x + 0.125).requires_grad_() for x in group] for group in groups]
        copies[0][0].tensor_model_parallel = True
        body = {
            "layers.0.attention.query_key_value.weight": weight.half(),
            "layers.0.attention.query_key_value.bias": bias.half(),
            "final_layernorm.weight": full[NORM].half(),
        }
        embedding = {"word_embeddings": {"weight": words.half()}}
        ranks[f"0{rank}"] = {
            "checkpoint_version": version or None,
            "model": {"language_model": {"embedding": embedding, "transformer": body}},
            "optimizer": {inner: adam(*groups, step=9), masters: copies, "grad_scaler": scaler},
        }
    args = {"model_parallel_size": 2, "num_attention_heads": 4, "params_dtype": torch.float16}
    save_legacy(tmp_path, ranks, args, _use_new_zipfile_serialization=zipped)

    checkpoint = storage.open_checkpoint(tmp_path)
    kinds = {"model": 0, "master": 0.125, "exp_avg": 1, "exp_avg_sq": 2}
    expected = {f"{kind}/{name}": full[name] + kinds[kind] for kind, name in product(kinds, full)}
    assert_same(read_all(checkpoint), expected)
    assert checkpoint.metadata["checkpoint_version"] == version
    assert checkpoint.metadata["optimizer"] == {
        "type": "adam",
        "step": 9,
        "grad_scaler": {"scale": 512.0, "growth_tracker": 3, "hysteresis_tracker": -1},
    }


def test_an_old_file_without_arguments_needs_the_number_of_heads(tmp_path):
    body = {"layers.0.attention.query_key_value.bias": in_old_order(values(12), 0, 2)}
    state = {"model": {"language_model": {"transformer": body}}, "total_iters": 10}
    save_legacy(tmp_path, {"00": state | {"iteration": None, "checkpoint_version": None}})
    checkpoint = storage.open_checkpoint(tmp_path)
    assert (checkpoint.metadata["args"], checkpoint.metadata["iteration"]) == ({}, 10)
    with pytest.raises(UsageError, match="number of attention heads"):
        read_all(checkpoint)
    assert_same(read(storage.open_checkpoint(tmp_path, 2), f"model/{QKV}.bias"), values(12))


OLD_QKV = "layers.0.attention.query_key_value.bias"


@pytest.mark.parametrize("level", [True, False], ids=["language_model", "bare"])
@pytest.mark.parametrize(
    "spell",
    [
        lambda w, b: {"embedding": {"word_embeddings": {"weight": w}}, "encoder": {OLD_QKV: b}},
        lambda w, b: {"embedding": {"word_embeddings.weight": w}, "transformer": {OLD_QKV: b}},
        lambda w, b: {"word_embeddings.weight": w, f"transformer.{OLD_QKV}": b},
        lambda w, b: {"m.word_embeddings.weight": w, f"m.transformer.{OLD_QKV}": b},
    ],
)
def test_older_spellings(spell, level):
    state = spell(values(2, 2), values(3))
    flat = flatten_model_state({"language_model": state} if level else state)
    assert_same(flat, {WORDS: values(2, 2), f"{QKV}.bias": values(3)})


def test_other_names_are_left_alone():
    x = values(1)
    flat = {"word_embeddings.weight": x, "transformer.final_layernorm.bias": x, "extra": "state"}
    assert flatten_model_state(flat) == flat
    assert list(flatten_model_state({"encoder": {"w": x}})) == ["encoder.w"]
    table = {"word_embeddings": {"weight": x}}
    nested = {
        "language_model": {"side": table, "embedding": table, "cross.attention.w": x},
        "word_embeddings_for_head": {"weight": x},
    }
    assert list(flatten_model_state(nested)) == [
        "language_model.side.word_embeddings.weight",
        WORDS,
        "language_model.cross.attention.w",
        "word_embeddings.weight",
    ]


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_a_users_flat_model_with_a_real_optimizer(tmp_path, name):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 3), nn.Linear(3, 2))
    model[2].register_buffer("mask", torch.ones(5))
    decayed = [model[index].weight for index in (0, 2, 3)]
    groups = [decayed, [p for p in model.parameters() if p.ndim == 1]]
    make, kind, options = {
        "adam": (torch.optim.Adam, "exp_avg", {}),
        "sgd": (torch.optim.SGD, "momentum_buffer", {"momentum": 0.9}),
    }[name]
    optimizer = make([{"params": group} for group in groups], lr=0.1, **options)
    model(values(4, 3)).square().sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iteration": 1}
    save_legacy(tmp_path, {"00": state})

    checkpoint = storage.open_checkpoint(tmp_path)
    assert checkpoint.metadata["optimizer"] == {"type": name, "step": 1, "grad_scaler": None}
    assert f"{kind}/2.mask" not in checkpoint.shapes
    for key, parameter in model.named_parameters():
        assert_same(read(checkpoint, f"model/{key}"), parameter)
        assert_same(read(checkpoint, f"{kind}/{key}"), optimizer.state[parameter][kind])


@pytest.mark.parametrize(
    ("model", "groups"),
    [
        ({"a.weight": values(2), "b.weight": values(2)}, ([values(2)], [values(2)])),
        ({"scale": values(2), "buffer": values(2)}, ([values(2)], [])),
        ({"a": {"w": values(2)}, "b": {"w": values(2)}}, ([values(2), values(2)], [])),
        ({WORDS: values(2, 2)}, ([values(2, 2), values(3)], [])),
        ({WORDS: values(2, 2)}, ([values(3, 2)], [])),
    ],
    ids=["either group", "either a buffer", "order unknown", "unsaved parameter", "other shape"],
)
def test_optimizer_state_is_never_guessed(tmp_path, model, groups):
    save_legacy(tmp_path, {"00": {"model": model, "optimizer": adam(*groups)}})
    checkpoint = storage.open_checkpoint(tmp_path)
    assert checkpoint.metadata["optimizer"] is None
    assert {name.split("/")[0] for name in checkpoint.shapes} == {"model"}


def test_moments_before_the_first_update_are_zero(tmp_path):
    inner = adam([values(2, 2)], []) | {"state": {}}
    saved = {"optimizer": inner, "fp32_from_fp16_params": [[values(2, 2)], []], "grad_scaler": {}}
    save_legacy(tmp_path, {"00": {"model": {WORDS: values(2, 2).bfloat16()}, "optimizer": saved}})
    checkpoint = storage.open_checkpoint(tmp_path)
    assert checkpoint.metadata["optimizer"] == {"type": "adam", "step": 0, "grad_scaler": None}
    assert_same(read(checkpoint, f"exp_avg_sq/{WORDS}"), torch.zeros(2, 2))


def test_berts_tied_copy_comes_before_its_head_in_the_optimizer(tmp_path):
    words, dense, bias, norm = values(2, 2), values(2, 2, start=9), values(2), values(2, start=5)
    ranks = {}
    for rank in ("00", "01"):
        first = {"language_model": {"embedding": {"word_embeddings": {"weight": words}}}}
        last = {
            "language_model": {},
            "lm_head": {"bias": bias, "dense.weight": dense, "layernorm.weight": norm},
            "word_embeddings_for_head": {"weight": words},
        }
        ranks[f"{rank}_000"] = {"model": first, "optimizer": adam([words], [])}
        ranks[f"{rank}_001"] = {"model": last, "optimizer": adam([words, dense], [bias, norm])}
    save_legacy(tmp_path, ranks)
    checkpoint = storage.open_checkpoint(tmp_path)
    assert_same(read(checkpoint, "exp_avg/lm_head.dense.weight"), dense + 1)
    assert_same(read(checkpoint, "exp_avg/lm_head.bias"), bias.repeat(2) + 1)
    assert "model/word_embeddings.weight" not in checkpoint.shapes


@pytest.mark.parametrize(
    ("suffixes", "parallelism"), [(("00", "01"), "tensor"), (("00_000", "00_001"), "pipeline")]
)
@pytest.mark.parametrize("name", ["lm_head.bias", "word_embeddings.weight", "head.w"])
def test_a_users_tensor_on_several_ranks(tmp_path, suffixes, parallelism, name):
    for root, starts in [(tmp_path / "equal", (0, 0)), (tmp_path / "unequal", (0, 1))]:
        states = [{"model": {name: values(3, start=start)}} for start in starts]
        save_legacy(root, dict(zip(suffixes, states, strict=True)))
    checkpoint = storage.open_checkpoint(tmp_path / "equal")
    assert_same(read_all(checkpoint), {f"model/{name}": values(3)})
    with pytest.raises(UsageError, match=f"{name} differs between the {parallelism} ranks"):
        storage.open_checkpoint(tmp_path / "unequal")


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ({}, (80, 48)),
        ({"consumed_train_samples": 5, "consumed_valid_samples": 0}, (5, 48)),
        ({"consumed_train_samples": 5, "train_samples": 1000}, (5, 0)),
    ],
)
def test_sample_counts_of_zero_are_rebuilt(tmp_path, saved, expected):
    args = {"global_batch_size": 8, "eval_interval": 4, "eval_iters": 3, **saved}
    save_legacy(tmp_path, {"00": {"model": {"w": values(1)}}}, args)
    metadata = storage.open_checkpoint(tmp_path).metadata
    assert (metadata["consumed_train_samples"], metadata["consumed_valid_samples"]) == expected


def test_a_file_as_a_gpu_wrote_it_in_2021(tmp_path, monkeypatch):
    scaler = type("DynamicLossScaler", (), {"__module__": "fp16.loss_scaler"})()
    scaler.cur_scale = 8.0
    weight = values(2, 2)
    optimizer = {"optimizer_state_dict": adam([weight], []), "loss_scaler": scaler}
    state = {"model": {WORDS: weight}, "optimizer": optimizer}
    with monkeypatch.context() as patch:
        module = types.SimpleNamespace(DynamicLossScaler=type(scaler))
        patch.setitem(sys.modules, "fp16", types.ModuleType("fp16"))
        patch.setitem(sys.modules, "fp16.loss_scaler", module)
        path = save_legacy(tmp_path, {"00": state | {"np_rng_state": np.random.get_state()}})
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    name = next(name for name in entries if name.endswith("data.pkl"))
    entries[name] = entries[name].replace(b"numpy._core", b"numpy.core")
    entries[name] = entries[name].replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:3")
    assert b"cuda:3" in entries[name] and b"numpy.core" in entries[name]
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)

    assert_same(read(storage.open_checkpoint(tmp_path), f"exp_avg/{WORDS}"), weight + 1)


@pytest.mark.parametrize("zipped", [True, pytest.param(False, marks=unzipped)])
def test_other_globals_are_refused_by_name_and_not_called(tmp_path, zipped):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    for name, value in [("open", MakesAFile()), ("fractions.Fraction", Fraction(1, 3))]:
        ranks = {"00": {"model": {}}}
        save_legacy(tmp_path / name, ranks, {"flag": value}, _use_new_zipfile_serialization=zipped)
        with pytest.raises(UsageError, match=rf"model_optim_rng\.pt needs \S*{name}, which is not"):
            storage.open_checkpoint(tmp_path / name)
    assert not (tmp_path / "made").exists()


def test_the_allow_list_of_the_process_is_left_as_it_was(tmp_path):
    save_legacy(tmp_path, {"00": {"model": {}}}, {"seed": 1})
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        storage.open_checkpoint(tmp_path)
        assert set(torch.serialization.get_safe_globals()) == before


@pytest.mark.parametrize("state", [{}, {"model": 3}, {"model": {}, "iteration": None}])
def test_a_file_of_something_else_is_named(tmp_path, state):
    save_legacy(tmp_path, {"00": state})
    with pytest.raises(UsageError, match=r"model_optim_rng\.pt is not laid out as"):
        storage.open_checkpoint(tmp_path)


@pytest.mark.slow
def test_a_changed_byte_is_never_loaded(tmp_path):
    weights = {"a": torch.arange(16.0), "b": torch.ones(3)}
    path = save_legacy(tmp_path, {"00": {"model": weights}}, {"seed": 1234})
    good, named = path.read_bytes(), set()
    for position in range(0, len(good), 9):
        path.write_bytes(good[:position] + bytes([good[position] ^ 1]) + good[position + 1 :])
        try:
            with storage.open_checkpoint(tmp_path) as checkpoint:
                assert_same(read_all(checkpoint), {f"model/{k}": v for k, v in weights.items()})
                assert checkpoint.metadata["args"] == {"seed": 1234}
        except storage.DamagedCheckpointError as error:
            assert str(path) in str(error)
            named.add(str(error).partition("checksum in model_optim_rng/")[2].partition(".\n")[0])
    assert named >= {"data.pkl", "data/0", "data/1"}


def test_a_rank_checks_only_the_files_that_it_takes_values_from(tmp_path):
    stages = {f"00_00{n}": {"model": {f"w{n}": torch.full((64,), 7.0)}} for n in range(2)}
    path = save_legacy(tmp_path, stages)
    seven = torch.tensor(7.0).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(seven, bytes(4), 1))
    checkpoint = storage.open_checkpoint(tmp_path)
    assert read(checkpoint, "model/w0").tolist() == [7] * 64
    with pytest.raises(storage.DamagedCheckpointError, match="mp_rank_00_001"):
        read(checkpoint, "model/w1")


def test_a_file_too_old_for_this_pytorch_is_not_called_damaged(tmp_path, monkeypatch):
    def load(*args, **options):
        """As PyTorch 2.16 answers."""
        raise pickle.UnpicklingError("a checkpoint that is not in the zipfile format")

    torch.save({}, path := tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    monkeypatch.setattr(torch, "load", load)
    with pytest.raises(UsageError, match="convert it once"):
        load_file(path)
    path.write_bytes(b"other bytes")
    with pytest.raises(UsageError, match="is not a PyTorch file"):
        load_file(path)
