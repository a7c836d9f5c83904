"""This module builds TensorRT-LLM's rank files in plain torch, and dequantizes their weights."""

import re

import torch
from safetensors.torch import load_file
from torch.nn.functional import pad

from tests.support.saving import read_json

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_MIXTRAL = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def expected(hf, *, kv_heads=2, tp=1, pp=1, ep=1, split=None, multiple=1):
    """Returns each rank's float tensors. MLPs are padded until a rank's share divides by
    `multiple`.
    """
    hf = {".".join(_MIXTRAL.get(p, p) for p in name.split(".")): t for name, t in hf.items()}
    count = 1 + max(int(name.split(".")[2]) for name in hf if ".layers." in name)
    embedding = hf["model.embed_tokens.weight"]
    rows = (0, 0, 0, -len(embedding) % tp)
    ranks = []
    for stage, layers in enumerate(torch.arange(count).tensor_split(pp)):
        for rank in range(tp):
            held = {}
            if stage == 0:
                held["transformer.vocab_embedding.weight"] = {
                    None: embedding,
                    "vocab": pad(embedding, rows).chunk(tp)[rank],
                    "hidden": embedding.chunk(tp, 1)[rank],
                }[split]
            if stage == pp - 1:
                held["transformer.ln_f.weight"] = hf["model.norm.weight"]
                head = hf.get("lm_head.weight", embedding)
                held["lm_head.weight"] = pad(head, rows).chunk(tp)[rank]
            for index, layer in enumerate(layers.tolist()):
                at = f"model.layers.{layer}."
                own = {name[len(at) :]: t for name, t in hf.items() if name.startswith(at)}
                tensors = _attention(own, kv_heads, tp, rank) | _mlp(own, tp, ep, rank, multiple)
                held |= {f"transformer.layers.{index}.{n}": t for n, t in tensors.items()}
            ranks.append(held)
    return ranks


def _attention(own, kv_heads, tp, rank):
    out = {
        "input_layernorm.weight": own["input_layernorm.weight"],
        "post_layernorm.weight": own["post_attention_layernorm.weight"],
        "attention.dense.weight": own["self_attn.o_proj.weight"].chunk(tp, 1)[rank],
    }
    for kind in ("weight", "bias") if "self_attn.q_proj.bias" in own else ("weight",):
        q, k, v = (own[f"self_attn.{name}_proj.{kind}"] for name in "qkv")
        copies = max(1, tp // kv_heads)
        k, v = (
            t.unflatten(0, (kv_heads, -1)).repeat_interleave(copies, 0).flatten(0, 1)
            for t in (k, v)
        )
        out[f"attention.qkv.{kind}"] = torch.cat([t.chunk(tp)[rank] for t in (q, k, v)])
    for ours, theirs in (
        ("self_attn.o_proj.bias", "attention.dense.bias"),
        ("self_attn.q_norm.weight", "attention.q_layernorm.weight"),
        ("self_attn.k_norm.weight", "attention.k_layernorm.weight"),
        ("mlp.down_proj.bias", "mlp.proj.bias"),
        ("mlp.shared_expert_gate.weight", "mlp.shared_expert_gate.weight"),
    ):
        out |= {theirs: own[ours]} if ours in own else {}
    return out


def _mlp(own, tp, ep, rank, multiple):
    def cut(name, dim, count=tp, index=rank):
        turned = own[name].transpose(dim, -1)
        padded = pad(turned, (0, -turned.shape[-1] % (multiple * count)))
        return padded.chunk(count, -1)[index].transpose(dim, -1)

    def gated(module, *share):
        up, gate = (cut(f"{module}.{name}_proj.weight", 0, *share) for name in ("up", "gate"))
        return torch.cat([up, gate]), cut(f"{module}.down_proj.weight", 1, *share)

    if "mlp.gate.weight" not in own:
        out = {"mlp.proj.weight": cut("mlp.down_proj.weight", 1)}
        for kind in ("weight", "bias") if "mlp.up_proj.bias" in own else ("weight",):
            out[f"mlp.fc.{kind}"] = cut(f"mlp.gate_proj.{kind}", 0)
            out[f"mlp.gate.{kind}"] = cut(f"mlp.up_proj.{kind}", 0)
        return out
    experts = torch.arange(len(own["mlp.gate.weight"])).chunk(ep)[rank % ep].tolist()
    fc, proj = zip(*(gated(f"mlp.experts.{e}", tp // ep, rank // ep) for e in experts), strict=True)
    out = {"mlp.fc.weight": torch.stack(fc), "mlp.proj.weight": torch.stack(proj)}
    if "mlp.shared_expert_gate.weight" in own:
        names = ("mlp.shared_expert.fc.weight", "mlp.shared_expert.proj.weight")
        out |= dict(zip(names, gated("mlp.shared_expert"), strict=True))
    return out | {"mlp.router.weight": own["mlp.gate.weight"].float()}


def ranks_in(folder):
    mapping = read_json(folder / "config.json")["mapping"]
    count = mapping["tp_size"] * mapping["pp_size"]
    assert len(list(folder.glob("*.safetensors"))) == count
    return [load_file(folder / f"rank{rank}.safetensors") for rank in range(count)]


def decoded(tensors):
    """Returns the weights that the kernels would compute with, in fp32."""
    out = {}
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        if kind in ("weight", "bias"):
            own = {
                n.rpartition(".")[2]: t
                for n, t in tensors.items()
                if re.fullmatch(rf"{module}\.\w+", n)
            }
            out[name] = _weight(own) if kind == "weight" else tensor.float()
    return out


def _weight(own):
    qdata, scale = own["weight"], own.get("weights_scaling_factor")
    if "per_channel_scale" in own:
        return qdata.float() * own["per_channel_scale"][:, None]
    if qdata.dtype == torch.float8_e4m3fn:
        return qdata.float() * scale[..., None]
    if qdata.dtype == torch.uint8:
        values = FP4[torch.stack([qdata % 16, qdata // 16], -1).flatten(-2).long()]
        scale = scale.float() * own["weights_scaling_factor_2"][..., None, None]
        return values * scale.repeat_interleave(16, -1)
    if qdata.dtype == torch.int8 and scale.ndim == 1:
        return qdata * scale[:, None] * own["prequant_scaling_factor"].float()
    if qdata.dtype == torch.int8:
        values = torch.stack([qdata << 4 >> 4, qdata >> 4], -2).flatten(-3, -2).float()
        group = values.shape[-1] // scale.shape[-1]
        values *= scale.repeat_interleave(group, -1)
        if "zero" in own:
            values += own["zero"].float().mT.repeat_interleave(group, -1)
        return values * own.get("prequant_scaling_factor", torch.ones(1)).float().unsqueeze(-2)
    return qdata.float()
