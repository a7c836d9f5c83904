"""This module has PEFT make adapters with random factors, and compute logits with a saved one."""

import warnings
import zlib

import peft
import torch

from tests.support.models import TOKENS
from tests.support.saving import pretrained

# The harness's Transformer Engine has only tensor classes, where PEFT would look for layers.
peft.tuners.lora.model.dispatch_transformer_engine = lambda *_, **__: None

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# The layers that Megatron fuses, each with the one whose A it takes.
_FUSED = {
    "k_proj": "q_proj",
    "v_proj": "q_proj",
    "up_proj": "gate_proj",
    "in_proj_ba": "in_proj_qkvz",
}
_FUSED |= dict.fromkeys(("in_proj_z", "in_proj_b", "in_proj_a"), "in_proj_qkv")


def wrap(model, **configs):
    """Returns `model` with an adapter for each keyword."""
    (first, settings), *others = configs.items()
    model = peft.get_peft_model(model, peft.LoraConfig(**settings), first)
    for name, settings in others:
        model.add_adapter(name, peft.LoraConfig(**settings))
    return model.eval()


def is_adapters(name):
    return ".lora_" in name or ".modules_to_save." in name


@torch.no_grad()
def randomize(model, *, fusable=False):
    """Randomizes the adapters, seeded by name so that all ranks agree. If `fusable`, layers that
    Megatron fuses share an A.
    """
    for name, parameter in model.named_parameters():
        if is_adapters(name):
            parts = [
                _FUSED.get(p, p) if fusable and ".lora_A." in name else p for p in name.split(".")
            ]
            generator = torch.Generator().manual_seed(zlib.crc32(".".join(parts).encode()))
            noise = 0.1 * torch.randn(parameter.shape, generator=generator)
            if "magnitude" in name:
                noise = 1 + 3 * noise
            parameter.copy_(parameter + noise if ".modules_to_save." in name else noise)
    return model


@torch.no_grad()
def logits_of(model):
    return model(TOKENS).logits


def trained(checkpoint, folder, *, fusable=False, **settings):
    """Has PEFT save an adapter in `folder`, and returns its logits."""
    model = randomize(wrap(pretrained(checkpoint.path), default=settings), fusable=fusable)
    model.save_pretrained(folder)
    assert_far(logits := logits_of(model), checkpoint.logits)
    return logits


def opened(model, folder):
    """Opens the adapter with PEFT, which must adapt exactly the layers that the file has."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return peft.PeftModel.from_pretrained(model, folder)


def peft_logits(checkpoint, folder):
    return logits_of(opened(pretrained(checkpoint.path), folder))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-4)


def assert_far(actual, expected):
    assert (actual - expected).abs().max() > 0.05
