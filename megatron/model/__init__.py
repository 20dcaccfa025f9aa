"""The models, and the wrappers that training puts around them."""

from megatron.distributed.losses import add_loss
from megatron.model.bert_model import BertModel
from megatron.model.biencoder_model import BiEncoderModel
from megatron.model.block import Block, Matrix
from megatron.model.config import TransformerConfig
from megatron.model.distributed import DistributedDataParallel
from megatron.model.gpt_model import GPTModel
from megatron.model.language_model import get_language_model
from megatron.model.module import Float16Module
from megatron.model.norms import LayerNorm
from megatron.model.pipeline_stage import PipelineStage
