"""config.json, to and from our flags."""

import json
import math
from pathlib import Path
from typing import Any

from megatron.conversion._architecture import Architecture, default_architecture
from megatron.conversion._huggingface.families import FAMILIES, Choice, Family, Number
from megatron.errors import UsageError

CONFIG = "config.json"

# In any family, these say how to run, label or sample from a model, and not what it computes.
_INERT = """
    transformers_version transformers.js_config _name_or_path _attn_implementation_autoset
    dtype torch_dtype initializer_range use_cache gradient_checkpointing chunk_size_feed_forward
    output_attentions output_hidden_states output_past output_scores return_dict
    return_dict_in_generate torchscript use_bfloat16 tf_legacy_loss
    id2label label2id _num_labels problem_type finetuning_task task_specific_params
    tokenizer_class prefix bos_token_id eos_token_id pad_token_id sep_token_id
    decoder_start_token_id forced_bos_token_id forced_eos_token_id
    max_length min_length do_sample temperature top_k top_p typical_p early_stopping num_beams
    num_beam_groups diversity_penalty repetition_penalty length_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size bad_words_ids num_return_sequences remove_invalid_values
    exponential_decay_length_penalty suppress_tokens begin_suppress_tokens
    is_decoder tie_encoder_decoder cross_attention_hidden_size
"""
_FIXED = {"is_encoder_decoder": False, "add_cross_attention": False, "pruned_heads": {}}
_LLAMA3_ROPE = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_ABSENT = object()


class _Fields:
    """A JSON object whose fields are taken out one by one, so that the unknown ones remain."""

    def __init__(self, source: str, values: dict[str, Any], prefix: str = "") -> None:
        self.source, self.values, self._prefix = source, dict(values), prefix

    def refusal(self, name: str, value: Any, implemented: str) -> UsageError:
        return UsageError(
            f"{self.source}: {self._prefix}{name} is {json.dumps(value)}, which is not "
            f"implemented.\nIt has to be {implemented}."
        )

    def one_of(self, name: str, allowed: list[Any], default: Any = _ABSENT) -> Any:
        value = self.values.pop(name, allowed[0] if default is _ABSENT else default)
        if value not in allowed:
            raise self.refusal(name, value, " or ".join(map(json.dumps, allowed)))
        return value

    def positive(self, name: str, kind: type, default: float | None, nullable: bool = False) -> Any:
        value = self.values.pop(name, default)
        if value is None and nullable:
            return None
        if type(value) not in (int, kind) or not 0 < value < math.inf:
            raise self.refusal(name, value, f"a {'whole ' * (kind is int)}number above 0")
        return kind(value)

    def check_all_taken(self) -> None:
        if self.values:
            names = ", ".join(self._prefix + name for name in self.values)
            raise UsageError(
                f"{self.source} has fields that are not implemented: {names}.\n"
                "If you know that they do not change the logits, convert a copy without them."
            )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path}: {error}.\nFetch the file again.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} is not a JSON object.\nFetch the file again.")
    return content


def read_config(config: dict[str, Any], source: str) -> tuple[Family, dict[str, Any]]:
    """The family, and every architecture flag with the dropouts and `padded_vocab_size`."""
    fields = _Fields(source, config)
    family = FAMILIES[fields.one_of("model_type", list(FAMILIES), default=None)]
    classes = [[name] for name in (family.class_name, family.pretraining_class) if name]
    fields.one_of("architectures", [*classes, None])
    for name, value in {**_FIXED, **family.fixed}.items():
        fields.one_of(name, [value])
    flags = default_architecture() | dict(family.flags) | _read_fields(fields, family)
    flags |= _derived_sizes(fields, family, flags) | _read_dropouts(fields, family)
    if family.output:
        flags |= _read_encoder(fields, family, flags)
    if family.rotates:
        flags |= _read_rope(fields)
        kinds = fields.values.pop("layer_types", None)
        if kinds is not None and not (
            isinstance(kinds, list) and all(kind == "full_attention" for kind in kinds)
        ):
            raise fields.refusal("layer_types", kinds, '"full_attention" for every layer')
    for name in (*_INERT.split(), *family.inert):
        fields.values.pop(name, None)
    fields.check_all_taken()
    return family, flags


def _read_fields(fields: _Fields, family: Family) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    given_by: dict[str, str] = {}
    for name, field in family.fields.items():
        if isinstance(field, Number):
            nullable = field.flag in ("num_query_groups", "kv_channels") or field.default is None
            flags[field.flag] = fields.positive(name, field.kind, field.default, nullable)
            continue
        value = fields.one_of(name, list(field.values), field.default)
        if flags.setdefault(field.flag, field.values[value]) != field.values[value]:
            raise fields.refusal(name, value, f"the same as {given_by[field.flag]}")
        given_by[field.flag] = name
    return flags


def _read_dropouts(fields: _Fields, family: Family) -> dict[str, float]:
    flags: dict[str, float] = {}
    given_by: dict[str, str] = {}
    for name, flag in family.dropouts.items():
        value = fields.values.pop(name, family.default_dropout) or 0.0
        if type(value) not in (int, float) or not 0 <= value < 1:
            raise fields.refusal(name, value, "at least 0 and below 1")
        if flags.setdefault(flag, value) != value:
            raise fields.refusal(name, value, f"the same as {given_by[flag]}, {flags[flag]}")
        given_by[flag] = name
    return {"hidden_dropout": 0.0} | flags


def _derived_sizes(fields: _Fields, family: Family, flags: Architecture) -> dict[str, Any]:
    hidden, heads = flags["hidden_size"], flags["num_attention_heads"]
    if not family.rotates and hidden % heads:
        names = {field.flag: name for name, field in family.fields.items()}
        divisor = f"a divisor of {names['hidden_size']}, {hidden}"
        raise fields.refusal(names["num_attention_heads"], heads, divisor)
    groups = (flags["num_query_groups"] or heads) if family.rotates else heads
    if heads % groups:
        raise fields.refusal("num_key_value_heads", groups, f"a divisor of the {heads} heads")
    return {
        "kv_channels": flags["kv_channels"] or hidden // heads,
        "ffn_hidden_size": flags["ffn_hidden_size"] or 4 * hidden,
        "group_query_attention": groups != heads,
        "num_query_groups": groups if groups != heads else 1,
    }


def _read_encoder(fields: _Fields, family: Family, flags: Architecture) -> dict[str, Any]:
    """`first_position` is the row of their table at which ours begins."""
    first, rows = 0, flags["max_position_embeddings"]
    if family.skips_positions:
        padding = fields.values.pop("pad_token_id", 1)
        if type(padding) is not int or not 0 <= padding < rows - 1:
            raise fields.refusal("pad_token_id", padding, f"a whole number below {rows - 1}")
        first = padding + 1
    return {
        "first_position": first,
        "max_position_embeddings": rows - first,
        "openai_gelu": flags["bias_gelu_fusion"],  # their head has the activation of their layers
    }


def _read_rope(fields: _Fields) -> dict[str, Any]:
    """`transformers` 4 has `rope_theta` and `rope_scaling`, and 5 has all in `rope_parameters`."""
    base = fields.positive("rope_theta", float, 10000.0)
    fields.one_of("partial_rotary_factor", [1.0, None])
    spellings = {
        name: fields.values.pop(name, None) for name in ("rope_scaling", "rope_parameters")
    }
    name = "rope_scaling" if spellings["rope_scaling"] else "rope_parameters"
    if not isinstance(values := spellings[name] or {}, dict):
        raise fields.refusal(name, values, "an object")
    rope = _Fields(fields.source, values, prefix=f"{name}.")
    kinds = ["default", "llama3"]
    kind = rope.one_of("rope_type", kinds, default=rope.one_of("type", kinds))
    rope.one_of("partial_rotary_factor", [1.0, None])
    flags = {"rotary_base": rope.positive("rope_theta", float, base)}
    if kind == "llama3":
        factor = rope.positive("factor", float, None)
        flags |= {"use_rope_scaling": True, "rope_scaling_factor": factor}
        for name, value in _LLAMA3_ROPE.items():
            rope.one_of(name, [value], default=None)
    rope.check_all_taken()
    return flags


def write_config(family: Family, flags: Architecture) -> dict[str, Any]:
    """In the spelling of `transformers` 4, which 5 and other programs read too."""
    config: dict[str, Any] = {"model_type": family.model_type, "architectures": [family.class_name]}
    for name, field in family.fields.items():
        config[name] = value = flags[field.flag]
        if isinstance(field, Choice):
            config[name] = next(theirs for theirs, ours in field.values.items() if ours == value)
    config |= {name: flags[flag] for name, flag in family.dropouts.items() if flag in flags}
    if family.output:
        config["max_position_embeddings"] += flags.get("first_position", 0)
        config["type_vocab_size"] = flags["num_token_types"] or 2
        if flags["bert_binary_head"]:
            config["architectures"] = [family.pretraining_class]
    if family.rotates:
        config["rope_theta"] = flags["rotary_base"]
        if flags["use_rope_scaling"]:
            scaling = {"rope_type": "llama3", "factor": flags["rope_scaling_factor"]}
            config["rope_scaling"] = scaling | _LLAMA3_ROPE
    return config
