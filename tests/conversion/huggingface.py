"""Tiny random models that `transformers` builds, which is the oracle for ours."""

import json

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from tests.conversion.support import quoted
from tests.support.paths import REFERENCE

VOCAB, MERGES = REFERENCE / "tokenizer/vocab.json", REFERENCE / "tokenizer/merges.txt"
BPE = f"--tokenizer-type GPT2BPETokenizer --vocab-file {VOCAB} --merge-file {MERGES}"
TOKENS = 523
RUN = f"""
    --use-checkpoint-args --seq-length 16 --micro-batch-size 2 --global-batch-size 4 --lr 0
    --train-iters 1 --eval-iters 0 --log-interval 1 --num-workers 0 --split 8,2,0
    --data-path {quoted(REFERENCE / "data/gpt_text_document")}
"""
"""A job that has no flags of the model."""

_GPT2 = {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_positions": 24}
_GPT2 |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
_LLAMA = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 40}
_LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16384}
_NANOCHAT = _LLAMA | {"pad_token_id": None, "rms_norm_eps": 1e-2}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
MODELS = {
    "gpt2": ("gpt2", _GPT2),
    "gpt2-erf": (
        "gpt2",
        _GPT2 | {"activation_function": "gelu", "n_inner": 24, "tie_word_embeddings": False},
    ),
    "llama": ("llama", _LLAMA | {"rms_norm_eps": 1e-2}),
    "llama3": (
        "llama",
        _LLAMA | {"head_dim": 32, "rope_parameters": LLAMA3 | {"rope_theta": 5e4}},
    ),
    "llama-biases": (
        "llama",
        _LLAMA | {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True},
    ),
    "qwen2": ("qwen2", _LLAMA | {"vocab_size": TOKENS + 6}),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 12, "tie_word_embeddings": True}),
    "arcee": ("arcee", _LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "nanochat": ("nanochat", _NANOCHAT | {"final_logit_softcapping": 2.0}),
    "nanochat-tied": (
        "nanochat",
        _NANOCHAT | {"head_dim": 12, "tie_word_embeddings": True, "final_logit_softcapping": None},
    ),
}


def _scaled(rope_type, **constants):
    """With heads so wide that pairs of features lie on the ramp, and on each side of it."""
    rope = {"rope_type": rope_type, "factor": 4.0, "rope_theta": 100.0, **constants}
    return _SMALL | {"head_dim": 16, "rope_parameters": rope}


def _by_layer_type(full, sliding):
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


# A text of 16 tokens is longer than each window, and than each original length.
_SMALL = _LLAMA | {"max_position_embeddings": 48, "pad_token_id": None}
_WINDOW = _SMALL | {"sliding_window": 5}
_MIXED = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_ORIGINAL = {"original_max_position_embeddings": 12}
_YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, "beta_fast": 1.5, **_ORIGINAL}
_YARN |= {"beta_slow": 0.25}
_GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 7}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
_DEEPSEEK = _SMALL | _EXPERTS | {"num_key_value_heads": 4, "first_k_dense_replace": 1}
_DEEPSEEK |= {"q_lora_rank": 10, "kv_lora_rank": 14, "qk_rope_head_dim": 8, "qk_nope_head_dim": 6}
_DEEPSEEK |= {"v_head_dim": 10, "n_routed_experts": 8, "n_group": 4, "topk_group": 2}
_NEOX = {name: value for name, value in _SMALL.items() if name != "num_key_value_heads"}
FAMILIES = {
    "mistral": ("mistral", _WINDOW | {"head_dim": 12}),
    "smollm3": ("smollm3", _SMALL | {"no_rope_layers": [0, 1]}),
    "phi3": ("phi3", _WINDOW),
    "gpt_neox": ("gpt_neox", _NEOX | {"rotary_pct": 0.5}),
    "olmo2": ("olmo2", _SMALL),
    "olmo3": ("olmo3", _MIXED | _by_layer_type(_YARN, {"rope_type": "default", "rope_theta": 100})),
    "gemma2": (
        "gemma2",
        _WINDOW | _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "gemma3_text",
        _MIXED
        | _GEMMA
        | _by_layer_type(
            {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
            {"rope_type": "default", "rope_theta": 30.0},
        ),
    ),
    "mixtral": ("mixtral", _WINDOW | {"num_local_experts": 4}),
    "qwen2_moe": (
        "qwen2_moe",
        _SMALL | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 20},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        _SMALL | _EXPERTS | {"num_experts": 4, "norm_topk_prob": True, "mlp_only_layers": [1]},
    ),
    "olmoe": ("olmoe", _SMALL | {"num_experts": 4, "num_experts_per_tok": 3}),
    "deepseek_v3": (
        "deepseek_v3",
        _DEEPSEEK | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    ),
}
VARIANTS = {
    "linear": ("llama", _scaled("linear")),
    "llama3-constants": (
        "llama",
        _scaled("llama3", low_freq_factor=0.2, high_freq_factor=1.5, **_ORIGINAL),
    ),
    "yarn": ("qwen2", _scaled("yarn", **_ORIGINAL)),
    "yarn-unrounded": ("qwen3", _scaled(**_YARN, truncate=False, attention_factor=0.8)),
    "yarn-mscales": ("llama", _scaled(**_YARN, mscale=2.0, mscale_all_dim=0.5)),
    "yarn-one-mscale": ("llama", _scaled(**_YARN, mscale=2.0)),
    "qwen2-window": ("qwen2", _WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "mistral-no-window": ("mistral", _SMALL | {"sliding_window": None}),
    "ministral": ("ministral", _MIXED | {"head_dim": 8}),
    "smollm3-window": ("smollm3", _MIXED | {"use_sliding_window": True}),
    "phi3-partial": ("phi3", _SMALL | {"partial_rotary_factor": 0.75}),
    "gpt_neox-serial": (
        "gpt_neox",
        _NEOX | {"use_parallel_residual": False, "hidden_act": "gelu_fast"},
    ),
    "qwen2_moe-step": (
        "qwen2_moe",
        FAMILIES["qwen2_moe"][1] | _WINDOW | {"decoder_sparse_step": 2, "use_sliding_window": True},
    ),
    "deepseek_v3-lite": (
        "deepseek_v3",
        _DEEPSEEK
        | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "n_shared_experts": 2}
        | {"norm_topk_prob": False, "first_k_dense_replace": 0, "rms_norm_eps": 1e-2}
        | {"rope_parameters": _YARN | {"mscale_all_dim": 1.0}},
    ),
}


def random_model(name):
    """Norms and biases are random too, so that no two tensors can be mistaken for each other."""
    family, fields = (MODELS | FAMILIES | VARIANTS)[name]
    fields = {"vocab_size": TOKENS, "bos_token_id": None, "eos_token_id": None} | fields
    config = transformers.AutoConfig.for_model(family, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for key, weight in model.named_parameters():
        is_scale = weight.dim() == 1 and key.endswith("weight")
        weight.data.normal_(float(is_scale), 0.2, generator=generator)
    for key, buffer in model.named_buffers():
        if key.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2, generator=generator)
    return model.eval()


def load_model(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def loss_of(model, text):
    return F.cross_entropy(model(text[:, :-1]).logits.transpose(1, 2), text[:, 1:])


def saved_tensors(folder):
    files = [load_file(path) for path in folder.glob("*.safetensors")]
    return {name: tensor for file in files for name, tensor in file.items()}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(actual[name].view(torch.uint8), tensor.view(torch.uint8)), name


def edit_config(folder, changes, without=()):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {name: value for name, value in config.items() if name not in without}
    (folder / "config.json").write_text(json.dumps(kept))
