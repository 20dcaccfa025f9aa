"""A pretraining script that uses only what Megatron-LM v2.5 offers, in the way its users do."""

from functools import partial

import torch
from torch.nn.parallel.distributed import DistributedDataParallel as TorchDDP

from megatron import get_args, get_timers, get_tokenizer, is_last_rank, mpu, print_rank_0
from megatron.data.gpt_dataset import build_train_valid_test_datasets
from megatron.model import DistributedDataParallel as LocalDDP
from megatron.model import Float16Module, get_language_model
from megatron.model.enums import AttnMaskType
from megatron.model.language_model import parallel_lm_logits
from megatron.model.module import MegatronModule
from megatron.model.utils import init_method_normal, scaled_init_method_normal
from megatron.training import pretrain
from megatron.utils import (
    average_losses_across_data_parallel_group,
    get_ltor_masks_and_position_ids,
    unwrap_model,
)


class HouseModel(MegatronModule):
    def __init__(self, pre_process, post_process):
        super().__init__()
        args = get_args()
        self.pre_process, self.post_process = pre_process, post_process
        self.language_model, self.body_key = get_language_model(
            num_tokentypes=0,
            add_pooler=False,
            encoder_attn_mask_type=AttnMaskType.causal,
            init_method=init_method_normal(args.init_method_std),
            scaled_init_method=scaled_init_method_normal(args.init_method_std, args.num_layers),
            pre_process=pre_process,
            post_process=post_process,
        )
        self.initialize_word_embeddings(init_method_normal)

    def set_input_tensor(self, tensor):
        self.language_model.set_input_tensor(tensor)

    def forward(self, ids, positions, mask):
        hidden = self.language_model(ids, positions, mask)
        if not self.post_process:
            return hidden
        return parallel_lm_logits(hidden, self.word_embeddings_weight(), True)


def add_house_flags(parser):
    group = parser.add_argument_group(title="house")
    group.add_argument("--experiment", required=True)
    group.add_argument("--metrics-file", help="a line of text for each training microbatch")
    return parser


def provide_model(pre_process=True, post_process=True):
    print_rank_0(f"building the model of {get_args().experiment}")
    return HouseModel(pre_process, post_process)


def provide_data(counts):
    args = get_args()
    return build_train_valid_test_datasets(
        args.data_path, args.data_impl, args.split, counts, args.seq_length, args.seed, True
    )


def score(labels, counted, training, logits):
    args = get_args()
    per_token = mpu.vocab_parallel_cross_entropy(logits.float(), labels)
    loss = torch.dot(per_token.flatten(), counted.flatten()) / counted.sum()
    (shared,) = average_losses_across_data_parallel_group([loss])
    if training and is_last_rank():
        with open(args.metrics_file, "a") as file:
            print(args.experiment, shared.item(), file=file)
    return loss, {"lm loss": shared}


def step(iterator, model):
    args, timers = get_args(), get_timers()
    timers("batch-generator").start()
    batch = next(iterator) if iterator is not None else None
    text = mpu.broadcast_data(["text"], batch, torch.int64)["text"]
    ids, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    resets = args.reset_position_ids, args.reset_attention_mask, args.eod_mask_loss
    mask, counted, positions = get_ltor_masks_and_position_ids(ids, get_tokenizer().eod, *resets)
    timers("batch-generator").stop()
    inner = unwrap_model(model, (TorchDDP, LocalDDP, Float16Module))
    assert isinstance(inner, HouseModel)
    return model(ids, positions, mask), partial(score, labels, counted, inner.training)


if __name__ == "__main__":
    defaults = {"tokenizer_type": "GPT2BPETokenizer"}
    pretrain(provide_data, provide_model, step, add_house_flags, defaults)
