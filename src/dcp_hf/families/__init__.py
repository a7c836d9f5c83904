'''This package says what each `model_type` calls its tensors on disk, and what shapes they have.

A `Family` is data. It maps each *role*, such as "q" or "expert_gate", to a stored name and a shape.
The layouts of Megatron, vLLM and the others are written in roles, so they need not know any
family's names. transformers models load and save without a family.

- `family.py` explains every field of `Family` and `Weight`, and lists the roles.
- `builtin/` has the declarations, and `building_blocks.py` the parts that several of them share.
- `wrapper.py` declares a multimodal model whose language model follows its nested config.
- `registry.py` finds a family by its `model_type`. For a type that has none, `nearest.py` finds the
  most similar, and `unknown.py` writes the error.
- `architecture.py` applies a family to one checkpoint. It reads the config and the tensors' names,
  and no tensor data. `places.py` parses those names for it, and `mtp.py` knows MTP layers' names.
- `contradictions.py` finds the fields of the config that a tensor's shape or absence contradicts.

To add a family:

1. Create one file in `builtin/`, where the registry finds it by itself. A close relative of a
   built-in family may go into its parent's file instead. Derive from the most similar family, and
   state only what differs. This would be all of `builtin/seed_oss.py`:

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

   Take `defaults` from the model's config class in transformers. If that class refuses a null
   for a size, so must `sizes`, as `STRICT_KV_HEADS` does for Mistral. A tensor with another name
   or shape than in the parent gets an entry in `roles`, as in `builtin/gemma.py`:

       roles={"o": Weight("{block}attn.wo.{param}", lambda s: (s.hidden, s.heads * s.head_dim))}

2. Add a row to the `SPECIMENS` of a file in `tests/support/zoo/`, with the settings of a tiny model
   and a few tensor names from a published checkpoint:

       "seed_oss": Specimen(HEADS, (LAYER + "self_attn.q_proj.bias",)),

   A family has a row in only one table. The other is `SETTINGS` in `tests/support/models.py`, for
   the six families on which the rest of the suite runs, such as Llama and Qwen3.

3. Run `pytest tests/families -k seed_oss`. It loads the model into sharded megatron-core and FSDP2
   models, compares their logits with transformers', and saves them again.
4. Run `pytest tests/layouts/test_megatron_config.py`. It names any key that dcp-hf reads otherwise
   than transformers does when the file omits it, and any size when it is null. If stock
   megatron-core cannot express the model, give the reason as the specimen's `gap`, and as
   `refused` if it has no modules for it. A bridge's modules then need a file of rules in
   `layouts/megatron/modules/`, and `conformance/bridge_families.py` checks them.
5. Add the `model_type` to the tables in `docs/families.md` and `docs/support.md`, and raise the
   count of model types in `README.md`. `pytest tests/test_docs.py -k families` checks these.

To declare a family in your own code instead, see `dcp_hf.extend`.
'''

from dcp_hf.families.architecture import Architecture, architecture_of
from dcp_hf.families.family import Family
from dcp_hf.families.mtp import MtpNames
from dcp_hf.families.places import Place
from dcp_hf.families.unknown import require_architecture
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
