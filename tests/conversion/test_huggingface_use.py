"""What `transformers` loads can be imported, and an export behaves there as it does here."""

import json
import shutil
from dataclasses import replace

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from megatron import conversion, storage
from tests.bert.support import VOCAB as WORDPIECES
from tests.bert.test_huggingface import SIZES
from tests.bert.test_huggingface import saved as saved_encoder
from tests.conversion.huggingface import (
    BPE,
    LLAMA3,
    MERGES,
    RUN,
    TOKENS,
    VOCAB,
    assert_same_bits,
    edit_config,
    load_model,
    random_model,
    saved_tensors,
)
from tests.conversion.support import convert, quoted, refusal, stored
from tests.support.jobs import train

TEXT = torch.randint(TOKENS, (2, 16), generator=torch.Generator().manual_seed(0))
PROSE = "In 2024 the  1234 words weren't\n\n cut alike... e\u0301 (or so)."
END = TOKENS - 1


def saved(name, folder):
    random_model(name).save_pretrained(folder)
    return folder


def round_trip(source, flags=""):
    ours = convert(source, source.with_name("ours"), "megatron", flags)
    return convert(ours, source.with_name("out"), "huggingface")


def as_if_trained(ours, **args):
    """The export of a run that began from `ours`, and saved these arguments."""
    with storage.open_checkpoint(ours) as checkpoint:
        contents = conversion.read_contents(checkpoint)
        metadata = contents.metadata | {"iteration": 1, "args": contents.metadata["args"] | args}
        writer = conversion.HuggingFaceWriter(replace(contents, metadata=metadata))
        return conversion.save(writer, ours.with_name("out"))


def own_tokenizer(**options):
    return transformers.GPT2Tokenizer.from_pretrained(VOCAB.parent, **options)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"unsloth_fixed": True, "auto_map": {}}),
        ("llama", {"architectures": ["LLaMAForCausalLM"], "rope_interleaved": True}),
        ("llama3", {"rope_scaling": LLAMA3 | {"beta": 2}, "sliding_window": None}),
        ("gpt2", {"n_special": 0, "predict_special_tokens": True, "architectures": ["GPT2Model"]}),
        ("gpt2", {"num_attention_heads": 2}),  # which goes before n_head
    ],
)
def test_a_config_is_read_as_transformers_reads_it(tmp_path, name, changes):
    edit_config(source := saved(name, tmp_path / "theirs"), changes)
    expected = load_model(source)(TEXT).logits
    edit_config(source, {"quantization_config": None})  # on which transformers 5.3 would fail
    assert torch.equal(load_model(round_trip(source))(TEXT).logits, expected)


@pytest.mark.parametrize(
    ("name", "embeddings", "head"),
    [
        ("gpt2", "transformer.wte.weight", "lm_head.weight"),
        ("qwen3", "model.embed_tokens.weight", "lm_head.weight"),
        ("bert", "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"),
    ],
)
def test_a_tied_weight_may_have_only_the_name_of_the_head(tmp_path, name, embeddings, head):
    (saved_encoder if name == "bert" else saved)(name, source := tmp_path / "theirs")
    tensors = saved_tensors(source)
    body = "" if name == "qwen3" else embeddings.partition(".")[0] + "."  # which may be left off
    renamed = {
        head if key == embeddings else key.removeprefix(body): tensors[key] for key in tensors
    }
    save_file(renamed, source / "model.safetensors")
    assert_same_bits(saved_tensors(round_trip(source)), tensors)


@pytest.mark.parametrize(
    ("name", "head", "like"),
    [
        ("gpt2", "lm_head.weight", "transformer.wte.weight"),
        ("bert", "cls.predictions.decoder.weight", "bert.embeddings.word_embeddings.weight"),
        ("bert", "cls.predictions.decoder.bias", "cls.predictions.bias"),
    ],
)
def test_a_head_that_differs_is_kept_although_the_config_ties_it(tmp_path, name, head, like):
    (saved_encoder if name == "bert" else saved)(name, source := tmp_path / "theirs")
    tensors = saved_tensors(source)
    save_file(tensors | {head: tensors[like] + 1}, source / "model.safetensors")
    load = transformers.AutoModelForMaskedLM.from_pretrained if name == "bert" else load_model
    before, after = load(source), load(round_trip(source))
    assert torch.equal(after(TEXT % 99).logits, before(TEXT % 99).logits)
    assert torch.equal(after.state_dict()[head], tensors[like] + 1)


@pytest.mark.parametrize("tokenizer", ["none", "own", "ours"])
@pytest.mark.parametrize("place", ["config.json", "generation_config.json"])
def test_a_round_trip_keeps_special_ids_and_generation_settings(tmp_path, place, tokenizer):
    source = saved("llama", tmp_path / "theirs")
    ids = {"bos_token_id": 7, "eos_token_id": [9, END], "pad_token_id": 8}
    settings = {"do_sample": True, "temperature": 0.6, "eos_token_id": [9, END, 11]}
    edit_config(source, ids)
    (source / "generation_config.json").unlink()
    if place == "config.json":
        edit_config(source, settings)
    else:
        transformers.GenerationConfig(**ids | settings).save_pretrained(source)
    if tokenizer == "own":
        own_tokenizer().save_pretrained(source)
    before, after = load_model(source), load_model(round_trip(source, BPE * (tokenizer == "ours")))
    for name in ids:
        assert getattr(after.config, name) == getattr(before.config, name)
    for name, value in (ids | settings).items():
        assert getattr(after.generation_config, name) == value


def test_a_round_trip_keeps_an_encoders_special_ids(tmp_path):
    saved_encoder("roberta", source := tmp_path / "theirs")
    ids = {"bos_token_id": 5, "eos_token_id": 6, "pad_token_id": 0}
    edit_config(source, ids)
    assert ids.items() <= json.loads((round_trip(source) / "config.json").read_text()).items()


@pytest.mark.slow
def test_training_passes_the_settings_on_and_adds_its_end_token(tmp_path):
    source = saved("llama", tmp_path / "theirs")
    transformers.GenerationConfig(eos_token_id=[9, 11], max_length=7).save_pretrained(source)
    ours, run = convert(source, tmp_path / "ours", "megatron", BPE), tmp_path / "run"
    flags = f"--load {quoted(ours)} --save {quoted(run)} --save-interval 1"
    train(flags, base=RUN)
    out = convert(run, tmp_path / "out", "huggingface")
    settings = transformers.GenerationConfig.from_pretrained(out)
    assert (settings.eos_token_id, settings.max_length) == ([END, 9, 11], 7)


@pytest.mark.parametrize("token", ["<|end|>", "."])
def test_an_export_stops_on_the_token_that_ended_the_documents(tmp_path, token):
    source, own = (
        saved("qwen2", tmp_path / "theirs"),
        own_tokenizer(extra_special_tokens=["<|end|>"]),
    )
    own.save_pretrained(source)
    (source / "special_tokens_map.json").write_text(json.dumps({"eos_token": own.eos_token}))
    ours = convert(source, tmp_path / "ours", "megatron")
    out = as_if_trained(ours, eod_token=token, huggingface_settings=None)
    theirs, model = transformers.AutoTokenizer.from_pretrained(out), load_model(out)
    end = own.convert_tokens_to_ids(token)
    assert theirs.eos_token_id == theirs.pad_token_id == model.config.eos_token_id == end
    assert theirs(PROSE).input_ids == own(PROSE).input_ids
    new = model.generate(TEXT[:1], max_new_tokens=4, sequence_bias=[[[end], 100.0]])[0, 16:]
    assert new.tolist() == [end]


@pytest.mark.parametrize("trained_with_bos", [True, False])
def test_an_export_cuts_and_begins_text_as_training_did(tmp_path, trained_with_bos):
    source = saved("llama", tmp_path / "theirs")
    own_tokenizer().save_pretrained(source)
    engine = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    # GPT-2's class, which the config names, would not cut text at every "e".
    cuts = [tokenizers.pre_tokenizers.Split("e", "isolated"), engine.pre_tokenizer]
    engine.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(cuts)
    engine.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A <|endoftext|>", special_tokens=[("<|endoftext|>", END)]
    )
    engine.save(str(source / "tokenizer.json"))
    ours = convert(source, tmp_path / "ours", "megatron")
    out = as_if_trained(ours, **{} if trained_with_bos else {"tokenizer_identity": None})
    expected = [END] * trained_with_bos + engine.encode(PROSE, add_special_tokens=False).ids
    assert transformers.AutoTokenizer.from_pretrained(out)(PROSE).input_ids == expected


def test_a_qwen2_with_our_tokenizer_keeps_its_logits_and_samples_only_tokens(tmp_path):
    source = saved("qwen2", tmp_path / "theirs")
    model = load_model(out := round_trip(source, BPE))
    torch.testing.assert_close(model(TEXT).logits, load_model(source)(TEXT).logits)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 1, "output_scores": True}
    [scores] = model.generate(TEXT, return_dict_in_generate=True, **options).scores
    assert scores[:, :TOKENS].isfinite().all() and scores[:, TOKENS:].isneginf().all()
    assert scores.shape[1] > TOKENS
    again = convert(out, tmp_path / "again", "megatron")
    assert_same_bits(stored(again)[0], stored(tmp_path / "ours")[0])


def test_a_qwen2_with_qwens_tokenizer_stays_one(tmp_path):
    source = saved("qwen2", tmp_path / "theirs")
    (own := transformers.Qwen2Tokenizer.from_pretrained(VOCAB.parent)).save_pretrained(source)
    out = as_if_trained(convert(source, tmp_path / "ours", "megatron"))
    assert type(load_model(out)).__name__ == "Qwen2ForCausalLM"
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    assert (theirs(PROSE).input_ids, theirs.bos_token) == (own(PROSE).input_ids, None)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The folder of `owner/model` in a cache of the hub, which is offline."""
    repository, commit = tmp_path / "cache/models--owner--model", "1" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return repository / "snapshots" / commit


@pytest.mark.parametrize("name", ["bert", "gpt2", "roberta"])
def test_a_cached_model_with_a_bare_vocabulary_imports_offline(tmp_path, cached, name):
    if name == "bert":
        saved_encoder("bert", cached)
        shutil.copy(WORDPIECES, cached / "vocab.txt")
        (cached / "added_tokens.json").write_text('{"alike": 487}')
    elif name == "roberta":
        fields = SIZES | {"vocab_size": TOKENS + 5, "type_vocab_size": 1}
        transformers.RobertaForMaskedLM(transformers.RobertaConfig(**fields)).save_pretrained(
            cached
        )
        tokens = ["<s>", "<pad>", "</s>", "<unk>", *json.loads(VOCAB.read_text()), "<mask>"]
        (cached / "vocab.json").write_text(json.dumps({t: n for n, t in enumerate(tokens)}))
        shutil.copy(MERGES, cached)
    else:
        (saved("gpt2", cached) / "generation_config.json").unlink()
        shutil.copy(VOCAB, cached), shutil.copy(MERGES, cached)
    out = convert(
        convert("owner/model", tmp_path / "ours", "megatron"), tmp_path / "out", "huggingface"
    )
    before, after = map(transformers.AutoTokenizer.from_pretrained, (cached, out))
    assert after(PROSE).input_ids == before(PROSE).input_ids
    if name == "roberta":
        assert after("a <mask> b").input_ids == before("a <mask> b").input_ids
    assert after.special_tokens_map == before.special_tokens_map


def test_offline_the_weights_are_enough_and_are_needed(tmp_path, cached, capsys):
    random_model("llama").save_pretrained(cached, max_shard_size=80_000)
    assert (
        stored(convert("owner/model", tmp_path / "ours", "megatron"))[1]["tokenizer_size"] is None
    )
    (cached / "model.safetensors.index.json").unlink()
    assert "hub is out of reach" in refusal(capsys, "owner/model", tmp_path / "out", "megatron")
