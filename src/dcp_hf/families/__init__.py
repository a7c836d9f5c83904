'''This package says what each `model_type` calls its tensors on disk, and what shapes they have.

A `Family` is data. It maps each *role*, such as "q" or "expert_gate", to a stored name and a shape.
The layouts of Megatron, vLLM and the others are written in roles, so they need not know any
family's names. transformers models load and save without a family.

- `family.py` explains every field of `Family` and `Weight`, and lists the roles.
- `builtin/` has the declarations, and `building_blocks.py` the parts that several of them share.
- `registry.py` finds a family by its `model_type`.
- `architecture.py` applies a family to one checkpoint. It reads the config and the tensors' names,
  and no tensor data.

To add a family:

1. Create one file in `builtin/`, where the registry finds it by itself. Derive from the most
   similar family, and state only what differs. This would be all of `builtin/seed_oss.py`:

       """Seed-OSS is Llama with a head size of its own, and with biases on Q, K and V."""

       from dcp_hf.families.builtin.llama import LLAMA
       from dcp_hf.families.family import MLP, QKV, roles_if

       SEED_OSS = LLAMA.derive(
           "seed_oss",  # The model_type in config.json.
           "SeedOss",  # Its transformers class is SeedOssForCausalLM.
           defaults={
               "head_dim": 128,
               "num_key_value_heads": 8,
               "attention_bias": True,
               "attention_dropout": 0.1,
           },
           biased=roles_if(attention_bias=QKV, attention_out_bias=("o",), mlp_bias=MLP),
       )

   Take `defaults` from the model's config class in transformers. A tensor with another name or
   shape than in the parent gets an entry in `roles`, as in `builtin/gemma.py`:

       roles={"o": Weight("{block}attn.wo.{param}", lambda s: (s.hidden, s.heads * s.head_dim))}

2. Add a row to `ZOO` in `tests/support/zoo.py`, with the settings of a tiny model and a few tensor
   names from a published checkpoint:

       "seed_oss": Specimen(_HEADS, (_L + "self_attn.q_proj.bias",)),

3. Run `pytest tests/families -k seed_oss`. It loads the model into sharded megatron-core and FSDP2
   models, compares their logits with transformers', and saves them again.
4. Run `pytest tests/layouts/test_megatron_config.py`. It names any default that differs from
   transformers'. If stock megatron-core cannot express the model, give the reason in `GAPS` there,
   and in `REFUSED` in `tests/conversion/test_torch_dist.py` if it has no modules for it.

To declare a family in your own code instead, see `dcp_hf.extend`.
'''

from dcp_hf.families.architecture import (
    Architecture,
    MtpNames,
    Place,
    architecture_of,
    require_architecture,
)
from dcp_hf.families.family import Family
from dcp_hf.model_config import Sizes

__all__ = [
    "Architecture",
    "Family",
    "MtpNames",
    "Place",
    "Sizes",
    "architecture_of",
    "require_architecture",
]
