"""A short training script for the `megatron.training` of megatron-core 0.21.

It stands in for Megatron-LM's `pretrain_gpt.py`, which is in no wheel, and knows nothing of dcp-hf.
"""

import torch
from megatron.core.enums import ModelType
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.training import argument_utils, global_vars, pretrain
from megatron.training.arguments import parse_and_validate_args
from megatron.training.datasets.providers import build_gpt_datasets


def datasets(sizes, vp_stage=None):
    return build_gpt_datasets(sizes, vp_stage, built_on_rank=lambda *_, **__: True)


def forward_step(batches, model):
    batch = next(batches)

    def summed(losses):
        loss, count = losses.float().sum(), torch.tensor(losses.numel(), dtype=torch.int)
        get_rerun_state_machine().validate_result(loss, torch.isnan, "The loss is NaN.")
        return loss, count, {"lm loss": torch.stack([loss.detach(), count])}

    return model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"]), summed


if __name__ == "__main__":
    datasets.is_distributed = True
    args = parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(
        args,
        argument_utils.gpt_config_from_args(args),
        data_cfg=argument_utils.gpt_data_config_from_args(args),
    )
    global_vars.set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
