"""This module builds the models to quantize, and writes a case's checkpoint and expected values."""

import torch
import transformers
from safetensors.torch import load_file, save_file

transformers.logging.disable_progress_bar()

# No projection is square, and every side is a multiple of 128.
SETTINGS = {
    "vocab_size": 101,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 32,
    "tie_word_embeddings": False,
}


def model(family="llama", dtype=torch.bfloat16, **settings):
    config = transformers.AutoConfig.for_model(family, **SETTINGS | settings)
    made = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    made.config.architectures = [type(made).__name__]
    for name, tensor in made.state_dict().items():
        noise = torch.randn(tensor.shape)
        tensor.copy_(1 + 0.3 * noise if "norm" in name else 0.05 * noise * _relief(tensor.shape))
    return made


def _relief(shape):
    """Returns magnitudes that differ from tile to tile, so that a neighbor's scale does not fit."""
    if len(shape) < 2:
        return 1
    rows, columns = (torch.arange(size) // 32 for size in shape[-2:])
    tiles = 2 ** torch.randn(rows[-1] + 1, columns[-1] + 1)
    return tiles[rows][:, columns]


def projections(model):
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and name != "lm_head"
    }


def save(folder, config, tensors):
    config.save_pretrained(folder / "checkpoint")
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "checkpoint" / "model.safetensors", {"format": "pt"})


def stored(folder):
    (file,) = (folder / "checkpoint").glob("*.safetensors")
    return load_file(file)


def under(module, tensors):
    """Returns the tensors of one module, by their names within it."""
    return {
        name.removeprefix(f"{module}."): tensor
        for name, tensor in tensors.items()
        if name.startswith(f"{module}.")
    }


def expect(folder, names, decoded):
    """Writes each of `names`: as decoded if it was quantized, and otherwise as it is stored."""
    tensors = stored(folder) | decoded
    expected = {name: tensors[name].float().contiguous() for name in names}
    save_file(expected, folder / "expected.safetensors")
