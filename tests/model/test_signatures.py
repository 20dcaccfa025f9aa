"""The parameter names, order and defaults that scripts written for v2.5 rely on."""

import inspect
import pkgutil
from enum import Enum

import pytest

from megatron.model import enums

LINEAR = "init_method=xavier_normal_ stride=1 keep_master_weight_for_test=False skip_bias_add=False"
ENDS = "pre_process=True post_process=True"
SAVE = "state_dict_for_save_checkpoint destination=None prefix= keep_vars=False"
SIGNATURES = [
    "mpu.initialize_model_parallel tensor_model_parallel_size_=1 pipeline_model_parallel_size_=1"
    " virtual_pipeline_model_parallel_size_=None",
    *(f"mpu.set_{x}_model_parallel_rank rank" for x in ("tensor", "pipeline", "virtual_pipeline")),
    *(f"mpu.set_{x}_model_parallel_world_size world_size" for x in ("tensor", "pipeline")),
    *(f"mpu.is_pipeline_{end}_stage ignore_virtual=False" for end in ("first", "last")),
    "mpu.broadcast_data keys data datatype",
    f"mpu.ColumnParallelLinear input_size output_size bias=True gather_output=True {LINEAR}",
    f"mpu.RowParallelLinear input_size output_size bias=True input_is_parallel=False {LINEAR}",
    "mpu.VocabParallelEmbedding num_embeddings embedding_dim init_method=xavier_normal_",
    "mpu.vocab_parallel_cross_entropy vocab_parallel_logits target",
    *(
        f"mpu.{verb}_tensor_model_parallel_region input_"
        for verb in ("copy_to", "reduce_from", "scatter_to", "gather_from")
    ),
    "mpu.set_tensor_model_parallel_attributes tensor is_parallel dim stride",
    "mpu.set_defaults_if_not_set_tensor_model_parallel_attributes tensor",
    "mpu.copy_tensor_model_parallel_attributes destination_tensor source_tensor",
    "mpu.checkpoint function args",
    "mpu.model_parallel_cuda_manual_seed seed",
    "mpu.random.RNGStatesTracker.fork name=model-parallel-rng",
    "mpu.random.RNGStatesTracker.add name seed",
    "mpu.random.RNGStatesTracker.set_states states",
    "mpu.divide numerator denominator",
    "mpu.split_tensor_along_last_dim tensor num_partitions contiguous_split_chunks=False",
    "mpu.split_tensor_into_1d_equal_chunks tensor",
    "mpu.gather_split_1d_tensor tensor",
    f"model.GPTModel num_tokentypes=0 parallel_output=True {ENDS}",
    "model.GPTModel.forward input_ids position_ids attention_mask labels=None tokentype_ids=None"
    " layer_past=None get_key_value=False forward_method_parallel_output=None",
    "model.GPTModel.load_state_dict state_dict strict=True",
    f"model.GPTModel.{SAVE}",
    "model.get_language_model num_tokentypes add_pooler encoder_attn_mask_type init_method=None"
    f" scaled_init_method=None add_decoder=False decoder_attn_mask_type=causal {ENDS}",
    "model.LayerNorm normalized_shape eps=1e-05",
    "model.Float16Module module args",
    "model.DistributedDataParallel module accumulate_allreduce_grads_in_fp32=True"
    " use_contiguous_buffers=True",
    "model.module.MegatronModule share_word_embeddings=True",
    f"model.module.MegatronModule.{SAVE}",
    "model.module.MegatronModule.initialize_word_embeddings init_method_normal",
    "model.utils.init_method_normal sigma",
    "model.utils.scaled_init_method_normal sigma num_layers",
    "model.utils.get_linear_layer rows columns init_method",
    "model.language_model.parallel_lm_logits input_ word_embeddings_weight parallel_output"
    " bias=None",
    "optimizer.get_megatron_optimizer model",
    "optimizer.MegatronOptimizer.scale_loss loss",
    "optimizer.MegatronOptimizer.load_state_dict state_dict",
    "optimizer.grad_scaler.ConstantGradScaler initial_scale",
    "optimizer.grad_scaler.DynamicGradScaler initial_scale min_scale growth_factor backoff_factor"
    " growth_interval hysteresis",
]


def spelled(parameter):
    default = parameter.default
    if default is parameter.empty:
        return parameter.name
    default = default.name if isinstance(default, Enum) else getattr(default, "__name__", default)
    return f"{parameter.name}={default}"


@pytest.mark.parametrize("line", SIGNATURES, ids=lambda line: line.split()[0])
def test_signature(line):
    name, *expected = line.split()
    parameters = inspect.signature(pkgutil.resolve_name(f"megatron.{name}")).parameters
    actual = [spelled(parameter) for parameter in parameters.values() if parameter.name != "self"]
    assert actual[: len(expected)] == expected
    assert all("=" in extra for extra in actual[len(expected) :])


def test_enums():
    kinds = enums.AttnMaskType, enums.LayerType, enums.AttnType
    assert [(kind(1).name, kind(2).name) for kind in kinds] == [
        ("padding", "causal"),
        ("encoder", "decoder"),
        ("self_attn", "cross_attn"),
    ]
