"""A retrieval model of two BERT bodies: one embeds queries, and the other what they look for."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from megatron.errors import UsageError
from megatron.model.bert_model import encode
from megatron.model.config import TransformerConfig
from megatron.model.enums import AttnMaskType
from megatron.model.language_model import get_language_model
from megatron.model.layers import Dense
from megatron.model.module import MegatronModule
from megatron.model.stream import Stream
from megatron.mpu.initialization import initialize_weights
from megatron.runtime.fallback import global_args


class Tower(nn.Module):
    """One stage of a BERT body. The last gives the hidden state of `[CLS]`, perhaps projected."""

    def __init__(
        self,
        config: TransformerConfig,
        num_tokentypes: int,
        projection_dim: int,
        pre_process: bool,
        post_process: bool,
    ) -> None:
        super().__init__()
        self.post_process = post_process
        self.language_model, _ = get_language_model(
            num_tokentypes,
            add_pooler=False,
            encoder_attn_mask_type=AttnMaskType.padding,
            pre_process=pre_process,
            post_process=post_process,
            config=config,
        )
        self.projection_enc: nn.Module = nn.Identity()
        if projection_dim and post_process:
            self.projection_enc = Dense(config, projection_dim)
            initialize_weights(self.projection_enc, config.seed, prefix="projection_enc.")

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, tokentype_ids: Tensor | None = None
    ) -> Tensor:
        output = encode(self.language_model, input_ids, attention_mask, tokentype_ids)
        return self.projection_enc(output[:, 0].contiguous()) if self.post_process else output


class BiEncoderModel(MegatronModule):
    """The current stage of both towers, or of one. Without `config`, the flags describe them."""

    query_model: Tower | None
    context_model: Tower | None

    def __init__(
        self,
        num_tokentypes: int = 2,
        parallel_output: bool = True,
        only_query_model: bool = False,
        only_context_model: bool = False,
        biencoder_shared_query_context_model: bool = False,
        pre_process: bool = True,
        post_process: bool = True,
        projection_dim: int = 0,
        config: TransformerConfig | None = None,
    ) -> None:
        """`parallel_output` keeps its place from v2.5. Each tensor rank gets whole vectors."""
        super().__init__(share_word_embeddings=False)
        if only_query_model and only_context_model:
            raise UsageError("only_query_model and only_context_model exclude each other.")
        self.config = config or TransformerConfig.from_args()
        self.pre_process, self.post_process = pre_process, post_process
        self.input_tensor: Tensor | None = None
        options = self.config, num_tokentypes, projection_dim, pre_process, post_process
        wanted = {"query_model": not only_context_model, "context_model": not only_query_model}
        if biencoder_shared_query_context_model:
            self.shared_model = Tower(*options)
            # Past `nn.Module`'s bookkeeping, so that each weight keeps one name.
            vars(self).update(
                {name: self.shared_model if wanted[name] else None for name in wanted}
            )
        else:
            for name in wanted:
                setattr(self, name, Tower(*options) if wanted[name] else None)

    def set_input_tensor(self, input_tensor: Tensor | None) -> None:
        self.input_tensor = input_tensor

    def forward(
        self,
        query_tokens: Tensor | None = None,
        query_attention_mask: Tensor | None = None,
        query_types: Tensor | None = None,
        context_tokens: Tensor | None = None,
        context_attention_mask: Tensor | None = None,
        context_types: Tensor | None = None,
    ) -> Any:
        """The queries' vectors and the contexts', each `[b, width]`, or None without its tokens.

        Inputs are as `BertModel`'s. The two kinds may differ in number and in length. Stages
        before the last return the rows of both streams as one tensor.
        """
        given = {
            "query": (self.query_model, query_tokens, query_attention_mask, query_types),
            "context": (self.context_model, context_tokens, context_attention_mask, context_types),
        }
        outputs, start = {}, 0
        for name, (tower, tokens, mask, types) in given.items():
            if tokens is None:
                continue
            if tower is None:
                raise UsageError(f"{name}_tokens are given, and the model has no {name} tower.")
            mask = torch.ones_like(tokens) if mask is None else mask
            if self.input_tensor is not None:
                shape = self._stream_shape(mask)
                rows = self.input_tensor[start : start + shape.numel()]
                tower.language_model.set_input_tensor(rows.view(*shape, -1))
                start += len(rows)
            outputs[name] = tower(tokens, mask, types)
        if self.post_process:
            return outputs.get("query"), outputs.get("context")
        return torch.cat([stream.flatten(0, 1) for stream in outputs.values()])[:, None]

    def _stream_shape(self, mask: Tensor) -> torch.Size:
        """The first two axes of what a stage hands on for a microbatch with this mask."""
        grid = mask.shape[1], len(mask)
        stream = Stream.of(grid, mask > 0.5, self.config.sequence_parallel, mask.device)
        return stream.enter(mask.t()[..., None]).shape[:2]


def biencoder_model_provider(
    only_query_model: bool = False,
    only_context_model: bool = False,
    biencoder_shared_query_context_model: bool = False,
    pre_process: bool = True,
    post_process: bool = True,
) -> BiEncoderModel:
    """The model that the run's flags describe. `pretrain` takes this as its model provider."""
    config, args = TransformerConfig.from_args(), global_args()
    assert args is not None
    return BiEncoderModel(
        2 if args.num_token_types is None else args.num_token_types,
        only_query_model=only_query_model,
        only_context_model=only_context_model,
        biencoder_shared_query_context_model=(
            biencoder_shared_query_context_model or args.biencoder_shared_query_context_model
        ),
        pre_process=pre_process,
        post_process=post_process,
        projection_dim=args.biencoder_projection_dim,
        config=config,
    )


def retrieval_scores(queries: Tensor, contexts: Tensor) -> Tensor:
    """`[queries, contexts]` inner products in fp32, scaled under `--retriever-score-scaling`."""
    scores, args = queries.float() @ contexts.float().t(), global_args()
    if args is not None and args.retriever_score_scaling:
        return scores / math.sqrt(args.hidden_size)
    return scores
