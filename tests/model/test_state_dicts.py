import pytest
import torch
from torch.testing import assert_close

from megatron import get_args, mpu
from megatron.model import GPTModel, get_language_model
from megatron.model.enums import AttnMaskType
from megatron.model.language_model import parallel_lm_logits
from megatron.model.module import MegatronModule
from megatron.model.utils import init_method_normal
from megatron.storage.v25.torch_file import load_file
from tests.model.support import batch, config, gpt
from tests.support.jobs import initialize
from tests.support.paths import REFERENCE
from tests.support.ranks import run_ranks

V25_SIZES = """--num-layers 4 --hidden-size 32 --max-position-embeddings 64 --no-mask-padded-vocab
    --tensor-model-parallel-size {0} --pipeline-model-parallel-size {0}"""


class UsersModel(MegatronModule):
    """Written as a script for v2.5 would."""

    def __init__(self, pre_process, post_process):
        super().__init__()
        self.language_model, self.key = get_language_model(
            0, False, AttnMaskType.causal, pre_process=pre_process, post_process=post_process
        )
        self.initialize_word_embeddings(init_method_normal)

    def forward(self, *inputs):
        hidden = self.language_model(*inputs)
        return parallel_lm_logits(hidden, self.word_embeddings_weight(), True)

    def state_dict_for_save_checkpoint(self, destination=None, prefix="", keep_vars=False):
        body = self.language_model.state_dict_for_save_checkpoint(destination, prefix, keep_vars)
        state = {self.key: body}
        if hasattr(self, "word_embeddings"):
            state[self._word_embeddings_for_head_key] = self.word_embeddings.state_dict()
        return state

    def load_state_dict(self, state_dict, strict=True):
        self.language_model.load_state_dict(state_dict[self.key], strict=strict)
        if hasattr(self, "word_embeddings"):
            self.word_embeddings.load_state_dict(state_dict[self._word_embeddings_for_head_key])


def check_v25_file(run, size):
    initialize(V25_SIZES.format(size))
    folder = f"mp_rank_{mpu.get_tensor_model_parallel_rank():02}"
    folder += f"_{mpu.get_pipeline_model_parallel_rank():03}" * (size > 1)
    saved = load_file(REFERENCE / run / "initial/release" / folder / "model_optim_rng.pt")["model"]
    ends = mpu.is_pipeline_first_stage(), mpu.is_pipeline_last_stage()
    ours, users = GPTModel(0, True, *ends), UsersModel(*ends)
    for model in (ours, users):
        model.load_state_dict(saved)
        assert_close(model.state_dict_for_save_checkpoint(), saved, rtol=0, atol=0)
        weight = model.word_embeddings_weight()
        assert len(weight) * size == get_args().padded_vocab_size
        assert getattr(weight, "shared", False) == (not ends[0])
    if size == 1:
        assert torch.equal(users(*batch()), ours(*batch()))


@pytest.mark.parametrize(
    ("run", "size"),
    [("gpt_run_blend", 1), pytest.param("gpt_run_tp2_pp2", 2, marks=pytest.mark.slow)],
)
def test_v25s_files_load_and_are_given_back_in_the_same_form(run, size):
    run_ranks(size * size, check_v25_file, run, size)


def old_spelling(model):
    body = model.state_dict_for_save_checkpoint()["language_model"]
    layers = {k.replace("self_attention", "attention"): v for k, v in body["encoder"].items()}
    return {"embedding": body["embedding"], "transformer": layers}


@pytest.mark.parametrize(
    "form", [GPTModel.state_dict, GPTModel.state_dict_for_save_checkpoint, old_spelling]
)
def test_every_form_round_trips(form):
    source, target = gpt(seed=1), gpt(seed=2)
    target.load_state_dict(form(source))
    assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_strict_loading_names_what_is_missing_or_extra():
    nested = gpt().state_dict_for_save_checkpoint()
    encoder = nested["language_model"]["encoder"]
    encoder["surplus"] = encoder.pop("final_layernorm.bias")
    with pytest.raises(RuntimeError, match=r"(?s)final_layernorm\.bias.*surplus"):
        gpt().load_state_dict(nested)
    assert len(gpt().load_state_dict(nested, strict=False).missing_keys) == 1


def test_a_missing_table_of_token_types_is_only_a_warning(capsys):
    source = gpt(seed=1).language_model
    target, _ = get_language_model(2, False, AttnMaskType.padding, config=config())
    name = "embedding.tokentype_embeddings.weight"
    expected = source.state_dict() | {name: target.state_dict()[name].clone()}
    target.load_state_dict(source.state_dict_for_save_checkpoint())
    assert_close(target.state_dict(), expected, rtol=0, atol=0)
    assert "token types" in capsys.readouterr().out


def test_parameters_have_v25s_names_and_order():
    parts = ["input_layernorm", "self_attention.query_key_value", "self_attention.dense"]
    parts += ["post_attention_layernorm", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"]
    modules = [*(f"layers.{n}.{part}" for n in range(2) for part in parts), "final_layernorm"]
    names = [f"embedding.{kind}_embeddings.weight" for kind in ("word", "position")]
    names += [f"encoder.{module}.{kind}" for module in modules for kind in ("weight", "bias")]
    assert list(dict(gpt().named_parameters())) == [f"language_model.{name}" for name in names]
