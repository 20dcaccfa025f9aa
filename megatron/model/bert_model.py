"""BERT: the shared body with a padding mask, a masked-token head and a sentence-order head."""

from argparse import Namespace
from typing import Any

import torch
from torch import Tensor, nn

from megatron import mpu
from megatron.errors import UsageError
from megatron.model.config import BlockBuilder, TransformerConfig
from megatron.model.enums import AttnMaskType
from megatron.model.language_model import (
    ModelWithOutputLayer,
    TransformerLanguageModel,
    get_language_model,
)
from megatron.model.layers import Dense, zeros
from megatron.model.mlp import ACTIVATIONS
from megatron.model.norms import make_norm, scale_tied_logits
from megatron.mpu.initialization import initialize_weights
from megatron.mpu.specs import spec_of
from megatron.runtime.device import on_host, upload
from megatron.runtime.fallback import global_args


class BertLMHead(nn.Module):
    """What comes between the body and the output layer, and that layer's bias."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        ranks = mpu.get_tensor_model_parallel_world_size()
        # Split and padded as the embedding's rows are.
        self.bias = zeros(config, mpu.divide(config.padded_vocab_size, ranks))
        mpu.set_tensor_model_parallel_attributes(self.bias, True, 0, 1)
        spec_of(self.bias).unpadded_rows = config.vocab_size
        self.dense = Dense(config)
        self.activation = ACTIVATIONS[config.head_activation].function
        self.layernorm = make_norm(config, config.hidden_size, split_input=False)
        scale_tied_logits(self.layernorm, config)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layernorm(self.activation(self.dense(hidden)))


class BertModel(ModelWithOutputLayer):
    """The current stage of a BERT model. Without `config`, the run's flags describe it."""

    is_stock = True

    def __init__(
        self,
        num_tokentypes: int = 2,
        add_binary_head: bool = True,
        parallel_output: bool = True,
        pre_process: bool = True,
        post_process: bool = True,
        config: TransformerConfig | None = None,
        *,
        mlp: BlockBuilder | None = None,
        attention: BlockBuilder | None = None,
    ) -> None:
        """`mlp` and `attention` build blocks of your own, as `get_language_model` describes."""
        body, _ = get_language_model(
            num_tokentypes,
            add_pooler=add_binary_head,
            encoder_attn_mask_type=AttnMaskType.padding,
            pre_process=pre_process,
            post_process=post_process,
            config=config,
            mlp=mlp,
            attention=attention,
        )
        super().__init__(body, parallel_output)
        self.num_tokentypes, self.add_binary_head = num_tokentypes, add_binary_head
        config = body.config
        if post_process:
            self.lm_head = BertLMHead(config)
            initialize_weights(self.lm_head, config.seed, prefix="lm_head.")
        if post_process and add_binary_head:
            self.binary_head = Dense(config, 2)
            initialize_weights(self.binary_head, config.seed, prefix="binary_head.")

    def forward(
        self,
        bert_model_input: Tensor,
        attention_mask: Tensor,
        tokentype_ids: Tensor | None = None,
        lm_labels: Tensor | None = None,
        return_hits: bool = False,
    ) -> Any:
        """All inputs are `[b, s]`, and the mask is 1 at real tokens and 0 at padding.

        The last stage returns each token's loss `[b, s]`, or without labels the logits, and the
        binary logits `[b, 2]` or None. A negative label costs no work and gives a loss of 0.
        `return_hits` adds a third value `[b, s]`, True where the label is the likeliest token.
        """
        assert lm_labels is not None or not return_hits, "return_hits needs lm_labels"
        wanted = None
        if lm_labels is not None:
            wanted = on_host(lm_labels) >= 0
            wanted[:, 0] |= self.add_binary_head
        body = self.language_model
        output = encode(body, bert_model_input, attention_mask, tokentype_ids, wanted)
        if not self.post_process:
            return output
        hidden, pooled = output if self.add_binary_head else (output, None)
        binary_logits = None if pooled is None else self.binary_head(pooled)
        if lm_labels is not None:
            losses, *hits = self._score(hidden, lm_labels, return_hits)
            return losses, binary_logits, *hits
        logits = self.logits(self.lm_head(hidden), self.parallel_output, self.lm_head.bias)
        return logits, binary_logits

    def _score(self, hidden: Tensor, labels: Tensor, with_hits: bool) -> list[Tensor]:
        """Run the head on the labelled positions alone, and spread its results over `[b, s]`."""
        chosen = upload((on_host(labels) >= 0).flatten().nonzero().squeeze(1), labels.device)
        rows = self.lm_head(hidden.flatten(0, 1).index_select(0, chosen))
        results = self.losses_and_hits(rows, labels.flatten()[chosen], self.lm_head.bias)
        return [
            values.new_zeros(labels.numel()).index_copy(0, chosen, values).view(labels.shape)
            for values in results[: 1 + with_hits]
        ]


def bert_model_provider(pre_process: bool = True, post_process: bool = True) -> BertModel:
    """The BERT that the run's flags describe."""
    config, args = TransformerConfig.from_args(), global_args()
    assert args is not None
    types, has_binary_head = num_token_types(args), args.bert_binary_head
    return BertModel(types, has_binary_head, True, pre_process, post_process, config)


def num_token_types(args: Namespace) -> int:
    """As in v2.5, a model has token types only for the sake of its binary head."""
    if args.num_token_types is None:
        return 2 if args.bert_binary_head else 0
    return args.num_token_types


def encode(
    body: TransformerLanguageModel,
    ids: Tensor,
    attention_mask: Tensor,
    tokentype_ids: Tensor | None,
    wanted: Tensor | None = None,
) -> Any:
    """Run one stage of BERT's body on padded sequences. Without token types, all are of type 0."""
    if attention_mask.shape != ids.shape:
        raise UsageError(
            f"BERT's attention mask has shape {list(attention_mask.shape)}, and its tokens "
            f"{list(ids.shape)}.\nGive a mask of the tokens' shape that is 1 at real tokens."
        )
    real = on_host(attention_mask) > 0.5
    positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    types = None
    if body.pre_process:
        types = _token_types(tokentype_ids, attention_mask > 0.5, body.num_tokentypes)
    wanted = None if wanted is None else wanted & real
    return body(ids, positions, None, tokentype_ids=types, real_tokens=real, wanted_tokens=wanted)


def _token_types(given: Tensor | None, real: Tensor, count: int) -> Tensor | None:
    if given is None:
        return torch.zeros_like(real, dtype=torch.int64) if count else None
    types = given.masked_fill(~real, 0)  # v2.5's samples have the id of [PAD] there
    outside = (types < 0) | (types >= max(count, 1))
    if not types.is_cpu:
        torch._assert_async(~outside.any(), "a token type is not one of the model's")
    elif outside.any():
        raise UsageError(
            f"the batch has token type {int(types[outside][0])}, and the model has {count} "
            "token types.\nGive the model more with --num-token-types, or pass tokentype_ids=None."
        )
    return types if count else None
