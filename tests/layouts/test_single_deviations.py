"""One thing at a time differs from an ordinary run: the result is a refusal, or the right logits.

The right logits are transformers' for a load, and the live model's for a save, which transformers
must then give from the saved folder.
"""

import random
import shutil
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers

import dcp_hf
from harness import worlds
from tests.support.loading import load, rewrite, stored
from tests.support.models import TOKENS, VOCAB, blank
from tests.support.saving import message_of, read_json, save
from tests.support.syncing import TWO

TRIALS = 4
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
COMMON = [
    {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}},
    {"rope_parameters": YARN | {"rope_theta": 1e4}},
    {"rms_norm_eps": 0.05},
    {"hidden_act": "gelu"},
    # These change no logit.
    {"max_position_embeddings": 64},
    {"initializer_range": 0.5},
]
SETTINGS = {
    "qwen2": COMMON,
    "qwen3_moe": [*COMMON, {"num_experts_per_tok": 3}, {"norm_topk_prob": False}],
    "deepseek_v3": [*COMMON, {"routed_scaling_factor": 1.5}, {"topk_group": 2}],
}


class Trial:
    """Every rank makes the same draws."""

    def __init__(self, checkpoint, folder, seed):
        self.checkpoint, self.folder, self.draw = checkpoint, folder, random.Random(seed)
        self.parallel = self.draw.choice([{"tp": 2}, {"pp": 2}, {"dp": 2}])
        self.name = self.draw.choice(sorted(stored(checkpoint.path)))
        self.setting = self.draw.choice(SETTINGS[checkpoint.config.model_type])

    def changed(self, edit=None, **config):
        return on_first(rewrite, self.checkpoint.path, self.folder / "changed", edit, **config)

    def megatron(self, path):
        from harness import cpu_megatron

        chunks = cpu_megatron.build(path, cpu_megatron.Parallel(**self.parallel), vocab=128)
        return dcp_hf.megatron.state_dict(chunks), chunks

    def any_model(self):
        """Returns a state dict, and a function that gives its model's logits."""
        if self.draw.random() < 0.5:
            model = blank(self.checkpoint.config)
            return model.state_dict(), lambda: model(TOKENS).logits
        state, chunks = self.megatron(self.checkpoint.path)
        return state, lambda: megatron_logits(chunks)


def on_first(function, *arguments, **options):
    result = [None if dist.get_rank() else function(*arguments, **options)]
    dist.broadcast_object_list(result)
    return result[0]


def megatron_logits(chunks):
    from harness import cpu_megatron

    logits = cpu_megatron.logits(chunks, TOKENS)
    return None if logits is None else logits[..., :VOCAB]


def logits_of(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path)(TOKENS).logits


def a_setting_of_the_checkpoint(trial):
    path, (state, chunks) = trial.changed(**trial.setting), trial.megatron(trial.checkpoint.path)
    load(state, path)
    return megatron_logits(chunks), logits_of(path)


def a_setting_of_the_model(trial):
    state, chunks = trial.megatron(path := trial.changed(**trial.setting))
    load(state, path)
    save(state, trial.folder / "out", source=trial.checkpoint.path)
    return megatron_logits(chunks), logits_of(trial.folder / "out")


def a_tensor_of_the_checkpoint(trial):
    name, edits = trial.name, [dict.pop]
    edits.append(lambda tensors, name: tensors.update({name: tensors[name][1:]}))
    edits.append(lambda tensors, name: tensors.update({name: tensors[name].half()}))
    edits.append(lambda tensors, name: tensors[name].neg_())
    edit = trial.draw.choice(edits)
    path, (state, logits) = trial.changed(lambda tensors: edit(tensors, name)), trial.any_model()
    load(state, path)
    return logits(), transformers.AutoModelForCausalLM.from_pretrained(path).float()(TOKENS).logits


def a_layer_of_the_checkpoint(trial):
    def add_layer(tensors):
        last = {name: each for name, each in tensors.items() if ".layers.1." in name}
        tensors |= {name.replace(".layers.1.", ".layers.2."): -each for name, each in last.items()}

    kinds = read_json(trial.checkpoint.path / "config.json").get("layer_types")
    sizes = {"num_hidden_layers": 3} | ({"layer_types": kinds + kinds[-1:]} if kinds else {})
    path, (state, logits) = trial.changed(add_layer, **sizes), trial.any_model()
    load(state, path)
    return logits(), logits_of(path)


def a_byte_of_a_saved_file(trial):
    def damage(position):
        content = bytearray((file := min(out.glob("*.safetensors"))).read_bytes())
        content[-1 - 4 * position] ^= 0x80
        file.write_bytes(content)

    save(trial.checkpoint.state, out := trial.folder / "out", source=trial.checkpoint.path)
    on_first(damage, trial.draw.randrange(1000))
    model = blank(trial.checkpoint.config)
    load(model.state_dict(), out)
    return model(TOKENS).logits, trial.checkpoint.logits


def a_file_in_the_destination(trial):
    def prepare(out):
        out.mkdir()
        shutil.copy(other / name, out / name)

    other = trial.changed(lambda tensors: tensors[trial.name].neg_(), **trial.setting)
    name = trial.draw.choice(["config.json", "model.safetensors"])
    on_first(prepare, out := trial.folder / "out")
    state, logits = trial.any_model()
    load(state, trial.checkpoint.path)
    save(state, out, source=trial.checkpoint.path, overwrite=trial.draw.random() < 0.5)
    return logits(), logits_of(out)


def one_ranks_copy(trial):
    state = {name: tensor.clone() for name, tensor in trial.checkpoint.state.items()}
    tensor = state[trial.draw.choice(sorted(state))]
    if trial.draw.randrange(2) == dist.get_rank():
        tensor.neg_()
    planner = trial.draw.choice([None, dcp_hf.HFSavePlanner()])
    save(state, trial.folder / "out", planner, source=trial.checkpoint.path)
    model = blank(trial.checkpoint.config)
    model.load_state_dict(state)
    return model(TOKENS).logits, logits_of(trial.folder / "out")


CHANGES = [
    a_setting_of_the_checkpoint,
    a_setting_of_the_model,
    a_tensor_of_the_checkpoint,
    a_layer_of_the_checkpoint,
    a_byte_of_a_saved_file,
    a_file_in_the_destination,
    one_ranks_copy,
]


@torch.no_grad()
def try_changes(checkpoint, folder, trials):
    outcomes = Counter()
    for change in CHANGES:
        for number in range(trials):
            seed = f"{checkpoint.config.model_type} {change.__name__} {number}"
            on_first((folder / seed).mkdir)
            trial = Trial(checkpoint, folder / seed, seed)
            try:
                found, expected = change(trial)
            except dcp.CheckpointException as failure:
                # DCP's default planner reports another size itself.
                assert "Size mismatch" in str(failure) or message_of(failure), seed
                outcomes["refused"] += 1
            except dcp_hf.Error:
                # megatron.config declines a setting that megatron-core cannot compute.
                assert change is a_setting_of_the_model, seed
            else:
                assert found is None or (found - expected).abs().max() < 1e-3, (seed, vars(trial))
                outcomes["right"] += 1
    return outcomes


@pytest.mark.parametrize("family", SETTINGS)
def test_one_change_gives_a_refusal_or_the_right_logits(family, saved, tmp_path):
    first, second = worlds.run(2, try_changes, saved(family, **TWO), tmp_path, TRIALS)
    assert first == second
    # Refusing everything would be right too, and of no use.
    assert min(first["right"], first["refused"]) >= TRIALS
