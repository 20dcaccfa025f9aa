"""The body that language models share: embeddings, the transformer, and an optional pooler."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from megatron import mpu
from megatron.errors import UsageError
from megatron.kernels import AttentionMask, Regularizers
from megatron.model.attention import Positions
from megatron.model.block import InitMethods
from megatron.model.cache import Past, past_length
from megatron.model.config import BlockBuilder, TransformerConfig
from megatron.model.context_checks import check_same_tokens, refuse_unaveraged_gradients
from megatron.model.enums import AttnMaskType
from megatron.model.layers import Dropout, LookupTable
from megatron.model.module import NestedStateModule, word_embedding
from megatron.model.norms import stream_norm
from megatron.model.stream import Stream
from megatron.model.transformer import ParallelTransformer
from megatron.model.utils import get_linear_layer, init_method_normal
from megatron.mpu.context import SequenceSplit
from megatron.mpu.groups import get_size, has_peers
from megatron.mpu.initialization import InitMethod, initialize_weights
from megatron.mpu.layers import vocab_parallel_logits, vocab_parallel_output_loss_and_hits
from megatron.mpu.specs import spec_of
from megatron.runtime import device
from megatron.runtime.device import upload
from megatron.runtime.fallback import global_args


def parallel_lm_logits(
    input_: Tensor,
    word_embeddings_weight: Tensor,
    parallel_output: bool,
    bias: Tensor | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """Logits from the tied embedding: this rank's columns, or all.

    Padding rows are masked, and the run's `--final-logit-softcapping` is applied.
    """
    vocab_size = vocab_size or spec_of(word_embeddings_weight).unpadded_rows
    soft_cap = getattr(global_args(), "final_logit_softcapping", None)
    logits = vocab_parallel_logits(input_, word_embeddings_weight, bias, vocab_size, soft_cap)
    return logits if parallel_output else mpu.gather_from_tensor_model_parallel_region(logits)


class Embedding(nn.Module):
    """Ids `[b, s]` to the residual stream `[s, b, h]`."""

    def __init__(self, config: TransformerConfig, init: InitMethod, num_tokentypes: int) -> None:
        super().__init__()
        width, dtype = config.hidden_size, config.params_dtype
        self.fp32_residual_connection = config.fp32_residual_connection
        self.word_embeddings = word_embedding(config, init)
        # Rounded to the weights' type, as Gemma has it.
        root = torch.tensor(width**0.5, dtype=dtype, device="cpu").item()
        self.multiplier = root if config.scale_embeddings else None
        self.position_embeddings = None
        if config.position_embedding_type == "learned_absolute":
            rows = config.max_position_embeddings
            self.position_embeddings = LookupTable(rows, width, init, dtype)
        self.tokentype_embeddings = (
            LookupTable(num_tokentypes, width, init, dtype) if num_tokentypes else None
        )
        self.layernorm = stream_norm(config) if config.norms_embeddings else nn.Identity()
        self.embedding_dropout = Dropout(config.hidden_dropout, "embedding")

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        tokentype_ids: Tensor | None = None,
        stream: Stream | None = None,
    ) -> Tensor:
        stream = stream or Stream((input_ids.shape[1], len(input_ids)), input_ids.device)
        x = self.word_embeddings(input_ids)
        if self.multiplier is not None:
            x = x * self.multiplier
        if self.position_embeddings is not None:
            x = x + self.position_embeddings(position_ids)
        if tokentype_ids is not None:
            assert self.tokentype_embeddings is not None, "this model has no token types"
            x = x + self.tokentype_embeddings(tokentype_ids)
        x = self.embedding_dropout(self.layernorm(stream.enter(x.transpose(0, 1))), stream)
        return x.float() if self.fp32_residual_connection else x


class Pooler(nn.Module):
    """One vector for each sequence, from the hidden state at one position."""

    def __init__(self, config: TransformerConfig, init_method: InitMethod) -> None:
        super().__init__()
        self.dense = get_linear_layer(config.hidden_size, config.hidden_size, init_method)
        self.dense.init_method = init_method  # type: ignore[assignment]
        self.dense.to(device.for_parameters(), config.params_dtype)
        spec_of(self.dense.weight).role = "head"

    def forward(self, hidden_states: Tensor, sequence_index: int = 0) -> Tensor:
        return torch.tanh(self.dense(hidden_states[:, sequence_index]))


class TransformerLanguageModel(NestedStateModule):
    """One stage of the body. The last returns `[b, s, h]`, and the others their `Stream`."""

    path = "language_model"
    has_reducer = False
    """Whether something averages its gradients over the context ranks."""

    def __init__(
        self,
        config: TransformerConfig,
        init: InitMethods,
        mask_type: AttnMaskType,
        num_tokentypes: int,
        add_pooler: bool,
        pre_process: bool,
        post_process: bool,
    ) -> None:
        super().__init__()
        self.pre_process, self.post_process = pre_process, post_process
        self.config, self.hidden_size, self.mask_type = config, config.hidden_size, mask_type
        self.num_tokentypes = num_tokentypes
        self.input_tensor: Tensor | None = None
        if pre_process:
            self.embedding = Embedding(config, init.embedding, num_tokentypes)
        causal = mask_type is AttnMaskType.causal
        self.encoder = ParallelTransformer(config, init, post_process, causal)
        self.pooler = Pooler(config, init.default) if add_pooler and post_process else None
        initialize_weights(self, config.seed, prefix=f"{self.path}.")

    def set_input_tensor(self, input_tensor: Tensor | None) -> None:
        """Give a stage after the first the output of the one before it."""
        self.input_tensor = input_tensor

    def forward(
        self,
        enc_input_ids: Tensor,
        enc_position_ids: Tensor,
        enc_attn_mask: Tensor | None,
        *,
        tokentype_ids: Tensor | None = None,
        layer_past: Sequence[Past] | None = None,
        get_key_value: bool = False,
        pooling_sequence_index: int = 0,
        real_tokens: Tensor | None = None,
        wanted_tokens: Tensor | None = None,
        gather_context: bool = True,
    ) -> Any:
        """The mask is True where a key is hidden. With None, the model's mask type decides.

        `real_tokens` `[b, s]` is False at padding, and in an encoder takes the mask's place. The
        layers then spend no work on padding, and its outputs are zeros. So are those where
        `wanted_tokens` `[b, s]` is False, which spares most of the last layer's work. Both set the
        sizes of tensors, so the host has to wait for them if they are on a GPU.

        Every context rank is given whole sequences, and works on its part of them, unless there is
        a cache. Without `gather_context`, the last stage returns only that part.
        """
        has_cache = layer_past is not None or get_key_value
        stream = self._stream(enc_input_ids, real_tokens, has_cache)
        ids, position_ids, types = (
            None if each is None else stream.own_positions(each, 1)
            for each in (enc_input_ids, enc_position_ids, tokentype_ids)
        )
        x, length = self.input_tensor, (stream.whole or stream).grid[0]
        if self.pre_process:
            if stream.context is not None:
                check_same_tokens(enc_input_ids)
            x = self.embedding(ids, position_ids, types, stream)
        elif x is None and not has_peers():  # no stage before this one has sent anything
            shape, dtype = (*stream.grid, self.hidden_size), self.config.params_dtype
            x = stream.enter(torch.randn(shape, dtype=dtype, device=device.current()))
            x = (x.float() if self.config.fp32_residual_connection else x).requires_grad_()
        assert x is not None, "call set_input_tensor() first"

        if real_tokens is None or self.mask_type is AttnMaskType.causal:
            past = past_length(layer_past[0]) if layer_past else 0
            mask = self._mask(enc_attn_mask, length, past)
        else:
            assert enc_attn_mask is None
            mask = AttentionMask()
            if stream.has_padding:
                mask = AttentionMask.of_padding(upload(real_tokens, x.device))
        if stream.context is not None:
            mask = replace(mask, split_length=length)
        wanted = stream
        if wanted_tokens is not None:
            wanted = self._stream(enc_input_ids, wanted_tokens, has_cache)
        positions = Positions(stream, wanted, cast(Tensor, position_ids), mask)
        if has_cache:
            x, presents = self.encoder.forward_with_cache(x, positions, layer_past)
        else:
            x, presents = self.encoder(x, positions), None
        if stream.context is not None and x.requires_grad and not self.has_reducer:
            x.register_hook(refuse_unaveraged_gradients)
        if self.post_process:
            x = wanted.leave(x)
            x = (wanted.all_positions(x) if gather_context else x).transpose(0, 1).contiguous()
        output = [x, presents] if get_key_value else x
        return output if self.pooler is None else (output, self.pooler(x, pooling_sequence_index))

    def _stream(self, ids: Tensor | None, real_tokens: Tensor | None, has_cache: bool) -> Stream:
        split, received = self.config.sequence_parallel, self.input_tensor
        is_whole = not split and get_size("context") == 1 and real_tokens is None
        if received is not None and is_whole and not self.pre_process:
            return Stream((len(received), received.shape[1]), received.device)
        assert ids is not None, "every stage needs the ids, for their shape"
        context = SequenceSplit(ids.shape[1]) if has_cache else SequenceSplit.of(ids.shape[1])
        return Stream.of_context(context, len(ids), real_tokens, split, ids.device)

    def _mask(self, given: Tensor | None, length: int, past: int) -> AttentionMask:
        causal = self.mask_type is AttnMaskType.causal
        return AttentionMask(causal) if given is None else AttentionMask.of(given, length, past)


def get_language_model(
    num_tokentypes: int,
    add_pooler: bool,
    encoder_attn_mask_type: AttnMaskType,
    init_method: InitMethod | None = None,
    scaled_init_method: InitMethod | None = None,
    add_decoder: bool = False,
    decoder_attn_mask_type: AttnMaskType = AttnMaskType.causal,
    pre_process: bool = True,
    post_process: bool = True,
    config: TransformerConfig | None = None,
    *,
    mlp: BlockBuilder | None = None,
    attention: BlockBuilder | None = None,
) -> tuple[TransformerLanguageModel, str]:
    """The current stage of the body, and the key under which v2.5's models save it.

    `mlp(config, layer)` and `attention(config, layer)` build modules that take the place of ours.
    Each maps `[s, b, h]` to the same shape. An MLP works token by token, and may get any of them.
    An attention gets whole sequences, a mask `[1 or b, 1, s, s]` that is True where a key is
    hidden, and `position_ids` if it has a parameter of that name.
    """
    if add_decoder:
        raise UsageError("add_decoder=True asks for an encoder-decoder model, and there is none.")
    config = (config or TransformerConfig.from_args()).with_blocks(mlp, attention)
    init = InitMethods.of(config, init_method, scaled_init_method)
    model = TransformerLanguageModel(
        config, init, encoder_attn_mask_type, num_tokentypes, add_pooler, pre_process, post_process
    )
    return model, model.path


class ModelWithOutputLayer(NestedStateModule):
    """What GPT and BERT share: a stage of the body, and on the last stage the output layer."""

    def __init__(self, body: TransformerLanguageModel, parallel_output: bool) -> None:
        config = body.config
        super().__init__(share_word_embeddings=not config.untie_embeddings_and_output_weights)
        self.language_model, self._language_model_key = body, body.path
        self.pre_process, self.post_process = body.pre_process, body.post_process
        self.vocab_size, self.parallel_output = config.vocab_size, parallel_output
        self.soft_cap = config.final_logit_softcapping
        self.regularizers = Regularizers(config.label_smoothing, config.z_loss_coeff)
        self.output_loss: Callable[..., Any] = vocab_parallel_output_loss_and_hits
        if self.share_word_embeddings:
            self.initialize_word_embeddings(init_method_normal, config)
        elif self.post_process:
            # Split and padded as the embedding is, though only its weight is used.
            std = config.init_method_std / config.width_ratio * (not config.zero_init_output_layer)
            self.output_layer = word_embedding(config, init_method_normal(std))
            spec_of(self.output_layer.weight).role = "output"
            initialize_weights(self.output_layer, config.seed, prefix="output_layer.")

    def set_input_tensor(self, input_tensor: Tensor | None) -> None:
        self.language_model.set_input_tensor(input_tensor)

    def output_weight(self) -> Tensor:
        """On the last stage, this rank's rows of the matrix that gives the logits."""
        is_tied = self.share_word_embeddings
        return self.word_embeddings_weight() if is_tied else self.output_layer.weight

    def logits(self, hidden: Tensor, parallel: bool, bias: Tensor | None = None) -> Tensor:
        """With `parallel` this rank's columns, and otherwise all."""
        weight = self.output_weight()
        logits = vocab_parallel_logits(hidden, weight, bias, self.vocab_size, self.soft_cap)
        return logits if parallel else mpu.gather_from_tensor_model_parallel_region(logits)

    def losses_and_hits(
        self, hidden: Tensor, labels: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        weight = self.output_weight()
        regularizers = self.regularizers if self.training else Regularizers()
        return self.output_loss(
            hidden, weight, labels, self.vocab_size, regularizers, bias, self.soft_cap
        )
