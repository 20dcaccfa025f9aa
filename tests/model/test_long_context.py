"""Windows and rope's variants against `transformers`, past the window and the original length."""

import pytest
import torch
import torch.nn.functional as F

from megatron.generation import Limits, Sampling, generate, number_repeats
from megatron.model import GPTModel
from megatron.model.block import Microbatch
from megatron.model.blocks import attention_of, flops_per_token
from tests.kernels.support import PeakBytes
from tests.model.support import EOD, batch, config, gpt

LENGTH, ORIGINAL = 150, 32
TEXT = torch.randint(1, 50, (2, LENGTH + 1), generator=torch.Generator().manual_seed(1))
LLAMA = {"position_embedding_type": "rope", "normalization": "RMSNorm", "activation": "swiglu"}
LLAMA |= {"add_bias_linear": False, "num_query_groups": 2, "kv_channels": 16, "num_layers": 3}
LLAMA |= {"hidden_size": 64, "max_position_embeddings": 160, "padded_vocab_size": 50}
LLAMA |= {"rotary_base": 100.0, "init_method_std": 0.15}
WINDOW = {"window_size": [6, 0]}
YARN = {"rope_type": "yarn", "original_max_position_embeddings": ORIGINAL}
SLIDING, FULL = "sliding_attention", "full_attention"


def rope(kind="default", **constants):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **constants}}


def yarn(**constants):
    return rope("yarn", original_max_position_embeddings=ORIGINAL, **constants)


CASES = {
    "window": (WINDOW, "mistral", {"sliding_window": 7}),
    "every second layer full": (
        WINDOW | {"window_attn_skip_freq": 2},
        "ministral",
        {"sliding_window": 7, "layer_types": [SLIDING, FULL, SLIDING]},
    ),
    "lists of layers": (
        WINDOW | {"window_attn_skip_freq": [0, 1, 1], "no_rope_freq": [0, 1, 0]},
        "smollm3",
        {"sliding_window": 7, "use_sliding_window": True, "no_rope_layers": [1, 0, 1]}
        | {"layer_types": [FULL, SLIDING, SLIDING]},
    ),
    "every third layer without positions": (
        {"no_rope_freq": 3},
        "smollm3",
        {"no_rope_layer_interval": 3},
    ),
    "a window's own rope": (
        WINDOW | YARN | {"window_rotary_base": 9.0, "window_rope_scaling": False},
        "mistral",
        {"sliding_window": 7} | rope(rope_theta=9.0),
    ),
    "partial and scaled": (
        {"rotary_percent": 0.5, "normalization": "LayerNorm"} | YARN,
        "stablelm",
        yarn(factor=5.0, partial_rotary_factor=0.5),
    ),
    "a softmax scale": ({"softmax_scale": 0.4}, "granite", {"attention_multiplier": 0.4}),
    "linear": ({"rotary_seq_len_interpolation_factor": 2.5}, "llama", rope("linear", factor=2.5)),
    "llama3": (
        {"rope_scaling_factor": 4.0, "rope_low_freq_factor": 0.5, "rope_high_freq_factor": 3.0}
        | {"original_max_position_embeddings": ORIGINAL},
        "llama",
        rope(
            "llama3",
            factor=4.0,
            low_freq_factor=0.5,
            high_freq_factor=3.0,
            original_max_position_embeddings=ORIGINAL,
        ),
    ),
    "yarn": (YARN | {"rotary_scaling_factor": 4.0}, "llama", yarn(factor=4.0)),
    "yarn's constants": (
        YARN
        | {"yarn_beta_fast": 3.0, "yarn_beta_slow": 0.5, "yarn_truncate": False}
        | {"mscale": 2.0, "mscale_all_dim": 0.7},
        "llama",
        yarn(factor=5.0, beta_fast=3, beta_slow=0.5, truncate=False, mscale=2, mscale_all_dim=0.7),
    ),
    "yarn's own factor": (
        YARN | {"yarn_attention_factor": 0.8},
        "llama",
        yarn(factor=5.0, attention_factor=0.8),
    ),
}


def their_names(model, read):
    """`read` of each of our parameters, under the names that Llama and its kin have."""
    found = {}
    for name, weight in model.named_parameters():
        name = name.replace("language_model.encoder", "model").replace("final_layernorm", "norm")
        name = name.replace("language_model.embedding.word_embeddings", "model.embed_tokens")
        name = name.replace("self_attention.dense", "self_attn.o_proj")
        layer, tensor = ".".join(name.split(".")[:3]), read(weight)
        if "query_key_value" in name:
            parts = tensor.view(2, 4, 16, -1).split([2, 1, 1], 1)
            for letter, part in zip("qkv", parts, strict=True):
                found[f"{layer}.self_attn.{letter}_proj.weight"] = part.flatten(0, 2)
        elif "dense_h_to_4h" in name:
            for word, part in zip(("gate", "up"), tensor.chunk(2), strict=True):
                found[f"{layer}.mlp.{word}_proj.weight"] = part
        else:
            found[name.replace("dense_4h_to_h", "down_proj")] = tensor
    return found


def pair(case):
    import transformers

    changes, family, fields = CASES[case]
    ours = gpt(**LLAMA | changes)
    sizes = {"hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": 3, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 50}
    sizes |= {"max_position_embeddings": 160, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
    sizes |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes | rope() | fields)
    )
    weights = their_names(ours, torch.Tensor.detach)
    theirs.load_state_dict(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]})
    return ours, theirs


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients_are_those_of_transformers(case):
    ours, theirs = pair(case)
    logits, expected = ours(*batch(TEXT[:, :-1])), theirs(TEXT[:, :-1]).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    for each in (logits, expected):
        F.cross_entropy(each.transpose(1, 2), TEXT[:, 1:]).backward()
    torch.testing.assert_close(
        their_names(ours, lambda weight: weight.grad),
        {name: weight.grad for name, weight in theirs.named_parameters()},
        atol=1e-5,
        rtol=1e-3,
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", ["lists of layers", "partial and scaled"])
def test_a_padded_batch_generates_from_its_cache_as_transformers_does(case):
    ours, theirs = pair(case)
    prompts, expected = [TEXT[0, :30].tolist(), TEXT[1, :3].tolist()], []
    for prompt in prompts:
        text = list(prompt)
        for _ in range(10):
            text.append(int(theirs(torch.tensor([text])).logits[0, -1].argmax()))
        expected.append(text[len(prompt) :])
    limits = Limits(max_new_tokens=10, max_length=160, vocab_size=50)
    done = generate([ours], list(number_repeats(prompts)), limits, Sampling(temperature=0))
    assert [completion.tokens for completion in done] == expected


def test_a_soft_cap_reaches_the_kernel():
    """A cap near zero makes all scores equal, as a scale near zero does."""
    capped, flat = (gpt(**{name: 1e-9}) for name in ("attn_logit_softcapping", "softmax_scale"))
    torch.testing.assert_close(capped(*batch()), flat(*batch()))
    assert not torch.allclose(capped(*batch()), gpt()(*batch()), atol=1e-2)


def test_a_users_attention_gets_its_layers_window():
    masks = []

    class Spy(torch.nn.Module):
        def forward(self, x, mask):
            masks.append(mask)
            return x

    sizes = config(window_size=[2, 0], window_attn_skip_freq=2)
    GPTModel(config=sizes, attention=lambda config, layer: Spy())(*batch())
    causal = torch.ones(1, 1, 12, 12).tril()
    assert torch.equal(torch.cat(masks), torch.cat([causal.triu(-2), causal]) == 0)


@pytest.mark.slow
def test_neither_training_nor_a_padded_prompt_makes_a_dense_mask():
    length = 4096
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "ffn_hidden_size": 4, "num_layers": 1}
    model = gpt(**sizes, max_position_embeddings=length, recompute_attention=True)
    tokens = torch.arange(length)[None] % 50 + EOD
    with PeakBytes() as memory:
        model(*batch(tokens, documents=True), labels=tokens).sum().backward()
        limits = Limits(max_new_tokens=2, max_length=length, vocab_size=50)
        generate([model], list(number_repeats([[1] * 4000, [2]])), limits, Sampling())
    assert memory.peak < length**2


def test_flops_and_activation_bytes_follow_each_layers_window():
    def sizes(**changes):
        return config(max_position_embeddings=1024, **changes)

    hidden_pairs = torch.ones(1024, 1024).tril(-100).sum().item()
    saved = flops_per_token(sizes()) - flops_per_token(sizes(window_size=[99, 0]))
    assert saved == pytest.approx(2 * 3 * 4 * 16 * hidden_pairs / 1024, rel=0.002)
    mixed, microbatch = (
        sizes(window_size=[99, 0], window_attn_skip_freq=2),
        Microbatch(1, 1024, 1, True, True),
    )
    assert flops_per_token(sizes()) - flops_per_token(mixed) == pytest.approx(saved / 2)
    narrow, full = (attention_of(mixed, layer).activation_bytes(microbatch)[0] for layer in (0, 1))
    assert full == attention_of(sizes()).activation_bytes(microbatch)[0] > 2 * narrow
