"""This module imitates the LoRA layers of mcore-bridge and Megatron-Bridge, which need a GPU.

They have the originals' module names, sharded keys and sharding, and compute with megatron-core's
own parallel layers. They also describe their shards as the originals do, including where that is
not how the forward pass uses them. Experts must not be cut by tensor parallelism.
"""

import zlib
from unittest import mock

import peft
import torch
import torch.distributed as dist
from peft.tuners.lora.layer import LoraLayer
from peft.utils.other import ModulesToSaveWrapper

import harness.cpu_megatron  # noqa: F401  (It makes megatron-core importable.)

# isort: split
from megatron.core import parallel_state
from megatron.core.tensor_parallel.layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from megatron.core.tensor_parallel.mappings import gather_from_tensor_model_parallel_region
from megatron.core.transformer.mlp import apply_swiglu_sharded_factory
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.utils import (
    make_sharded_tensors_for_checkpoint,
    sharded_state_dict_default,
)

_SHARDED = (ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding)


def _is_grouped(layer):
    return hasattr(layer, "num_gemms")


def _sides(base):
    """Returns the numbers of inputs and outputs of the unsharded layer."""
    if isinstance(base, ColumnParallelLinear | RowParallelLinear):
        return base.input_size, base.output_size
    return tuple(reversed(next(base.parameters()).shape))


def _parallel(kind, base, inputs, outputs, **options):
    expert = _is_grouped(base) or getattr(base, "is_expert", False)
    common = {"config": base.config, "init_method": None, "bias": False, "skip_bias_add": True}
    return kind(inputs, outputs, is_expert=expert, **common, **options)


def _grouped(base, inputs, outputs):
    common = {"config": base.config, "init_method": None, "bias": False, "skip_bias_add": False}
    layer = type(base)(
        base.num_gemms, inputs, outputs, is_expert=True, pg_collection=base._pg_collection, **common
    )
    for index in range(base.num_gemms):
        layer.register_parameter(f"weight{index}", torch.nn.Parameter(torch.empty(outputs, inputs)))
    return layer


def _apply(layer, rows, *counts):
    output = layer(rows, *counts) if _is_grouped(layer) else layer(rows)
    return output[0] if isinstance(output, tuple) else output


def _wrap_forward(base, update):
    """Adds the update to a router before it chooses, and to any other layer at its output."""
    if isinstance(base, TopKRouter):
        plain = base.gating
        base.gating = lambda rows: plain(rows) + update(rows)
        return base

    def forward(rows, *counts, **options):
        output, bias = base(rows, *counts, **options)
        return output + update(rows, *counts), bias

    return forward


def _described_children(module, prefix="", sharded_offsets=(), metadata=None):
    described = {}
    for name, child in module.named_children():
        keyed = isinstance(child, torch.nn.ModuleDict | torch.nn.ParameterDict)
        parts = [(f"{name}.{key}", part) for key, part in child.named_children()] * keyed
        for path, part in parts if keyed else [(name, child)]:
            group = parallel_state.get_tensor_model_parallel_group()
            inner = f"{prefix}{path}."
            described |= sharded_state_dict_default(part, inner, sharded_offsets, metadata, group)
    return described


class PeftLayer(torch.nn.Module, LoraLayer):
    """This is mcore-bridge's layer, which shards only the factor on the base layer's
    sharded side.
    """

    def __init__(self, base_layer, adapter_name, config, r, lora_alpha, **_):
        super().__init__()
        LoraLayer.__init__(self, base_layer)
        self._active_adapter = adapter_name
        self.update_layer(adapter_name, r, lora_alpha=lora_alpha, config=config)
        vars(self)["_forward"] = _wrap_forward(base_layer, self._update)

    def _get_in_out_features(self, module):
        return _sides(module)

    def update_layer(self, adapter_name, r, *, lora_alpha, config, **_):
        base, inputs, outputs = self.base_layer, self.in_features, self.out_features
        a, b = torch.nn.Linear(inputs, r, bias=False), torch.nn.Linear(r, outputs, bias=False)
        if _is_grouped(base):
            a, b = _grouped(base, inputs, r), _grouped(base, r, outputs)
        elif isinstance(base, RowParallelLinear):
            a = _parallel(RowParallelLinear, base, inputs, r, input_is_parallel=True)
        elif isinstance(base, ColumnParallelLinear):
            b = _parallel(ColumnParallelLinear, base, r, outputs, gather_output=base.gather_output)
        self.lora_A[adapter_name], self.lora_B[adapter_name] = a, b
        self.lora_dropout[adapter_name] = torch.nn.Identity()
        self.r[adapter_name], self.lora_alpha[adapter_name] = r, lora_alpha
        self.scaling[adapter_name] = lora_alpha / (r**0.5 if config.use_rslora else r)

    def _update(self, rows, *counts):
        return sum(
            _apply(self.lora_B[name], _apply(self.lora_A[name], rows, *counts), *counts)
            * self.scaling[name]
            for name in self.active_adapters
            if name in self.lora_A
        )

    def forward(self, *arguments, **options):
        return self._forward(*arguments, **options)

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        """Gate and up are told apart in the base weight, and not in B."""
        described = _described_children(self, prefix, sharded_offsets, metadata)
        for key, entry in described.items():
            if key.startswith(f"{prefix}base_layer.") and prefix.endswith("linear_fc1."):
                axes = entry.prepend_axis_num if hasattr(entry, "prepend_axis_num") else None
                if axes is not None:
                    cuts = zip(range(axes), entry.global_offset, entry.global_shape, strict=False)
                    described[key] = apply_swiglu_sharded_factory(entry, tuple(cuts))
        return described


def _described_copies(module, prefix="", sharded_offsets=(), metadata=None):
    """Lists a head's copy a second time under the head's usual key, which `GPTModel` insists on."""
    described = _described_children(module, prefix, sharded_offsets, metadata)
    if prefix == "output_layer.":
        described[f"{prefix}weight"] = next(v for k, v in described.items() if ".modules_to" in k)
    return described


def wrap_with_peft(chunks, **configs):
    """Wraps each chunk in a real `PeftModel` as mcore-bridge does, with an adapter per keyword."""
    ModulesToSaveWrapper.sharded_state_dict = _described_copies
    wrapped = []
    with mock.patch.object(dist.ProcessGroup, "__deepcopy__", lambda group, _: group, create=True):
        for model in chunks:
            grouped = {type(module) for module in model.modules() if _is_grouped(module)}
            kinds = [ColumnParallelLinear, RowParallelLinear, TopKRouter, *grouped]
            for name, settings in configs.items():
                config = peft.LoraConfig(**settings)
                config._register_custom_module(dict.fromkeys(kinds, PeftLayer))
                if isinstance(model, peft.PeftModel):
                    model.add_adapter(name, config)
                else:
                    model = peft.get_peft_model(model, config, name)
            wrapped.append(model.eval())
    return wrapped


class _Adapter(torch.nn.Module):
    """This is Megatron-Bridge's adapter. Both factors are sharded, so no rank has either whole."""

    def __init__(self, base, dim, alpha):
        super().__init__()
        (inputs, outputs), self.dim, self.alpha = _sides(base), dim, alpha
        self.activation = self.dropout = torch.nn.Identity()
        if isinstance(base, RowParallelLinear):
            self.linear_in = _parallel(RowParallelLinear, base, inputs, dim, input_is_parallel=True)
        else:
            self.linear_in = _parallel(ColumnParallelLinear, base, inputs, dim, gather_output=True)
        gather = getattr(base, "gather_output", True)
        self.linear_out = _parallel(ColumnParallelLinear, base, dim, outputs, gather_output=gather)

    def forward(self, rows, *_):
        inner = self.activation(_apply(self.linear_in, rows))
        return _apply(self.linear_out, inner) * (self.alpha / self.dim)


class BridgeLayer(torch.nn.Module):
    """This wrapper keeps the base layer's keys. A rank's grouped experts share one adapter."""

    def __init__(self, base, dim, alpha):
        super().__init__()
        self.to_wrap, self.adapter = base, _Adapter(base, dim, alpha)
        vars(self)["_forward"] = _wrap_forward(base, self.adapter)

    def forward(self, *arguments, **options):
        return self._forward(*arguments, **options)

    @property
    def sequence_parallel(self):
        return self.to_wrap.sequence_parallel

    @property
    def gather_output(self):
        return self.to_wrap.gather_output

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        own = _described_children(self.adapter, f"{prefix}adapter.", sharded_offsets, metadata)
        if prefix.endswith("linear_fc1."):
            key = f"{prefix}adapter.linear_out.weight"
            own[key] = apply_swiglu_sharded_factory(own[key], sharded_offsets)
        return self.to_wrap.sharded_state_dict(prefix, sharded_offsets, metadata) | own


class BridgeDoraLayer(BridgeLayer):
    """This scales all that the layer returns first, by the norms of the rank's own columns.

    The magnitude is described as one range of the rows, even where those are gate's and up's.
    """

    def __init__(self, base, dim, alpha):
        super().__init__(base, dim, alpha)
        self.adapter.weight_magnitude = torch.nn.Parameter(self._norms())

    @torch.no_grad()
    def _norms(self):
        adapter = self.adapter
        a, b = adapter.linear_in.weight, adapter.linear_out.weight
        if isinstance(self.to_wrap, RowParallelLinear):
            b = gather_from_tensor_model_parallel_region(b.T.contiguous()).T
        else:
            a = gather_from_tensor_model_parallel_region(a.T.contiguous()).T
        return (self.to_wrap.weight + adapter.alpha / adapter.dim * b @ a).norm(dim=1)

    def forward(self, *arguments, **options):
        output, bias = self._forward(*arguments, **options)
        return output * (self.adapter.weight_magnitude / self._norms()), bias

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        axes = {} if isinstance(self.to_wrap, RowParallelLinear) else {"weight_magnitude": 0}
        own = {"weight_magnitude": self.adapter.weight_magnitude}
        described = make_sharded_tensors_for_checkpoint(
            own, f"{prefix}adapter.", axes, sharded_offsets
        )
        return super().sharded_state_dict(prefix, sharded_offsets, metadata) | described


def wrap_with_bridge(chunks, target_modules, r, lora_alpha, use_dora=False):
    """Wraps layers in place as Megatron-Bridge does, with one adapter that has no name."""
    for chunk in chunks:
        for path, module in list(chunk.named_modules()):
            if any(f".{path}".endswith(f".{target}") for target in target_modules):
                kind = BridgeDoraLayer if use_dora else BridgeLayer
                chunk.set_submodule(path, kind(module, r, lora_alpha).eval())
    return chunks


def adapter_weights(chunks):
    """Returns the factors and the copies in `modules_to_save`, by chunk and local name."""
    return {
        (index, name): parameter
        for index, chunk in enumerate(chunks)
        for name, parameter in chunk.named_parameters()
        if any(part in name for part in (".lora_", ".adapter.", ".modules_to_save."))
    }


@torch.no_grad()
def randomize(chunks):
    """Moves each of the adapter's weights, alike on the ranks that are its replicas."""
    for (index, name), parameter in adapter_weights(chunks).items():
        place = [index, name, parallel_state.get_pipeline_model_parallel_rank()]
        module = chunks[index].get_submodule(name.rpartition(".")[0])
        if ".experts." in name:
            place.append(parallel_state.get_expert_model_parallel_rank())
        elif isinstance(module, _SHARDED) or name.endswith("weight_magnitude"):
            place.append(parallel_state.get_tensor_model_parallel_rank())
        generator = torch.Generator().manual_seed(zlib.crc32(repr(place).encode()))
        noise = 0.1 * torch.randn(parameter.shape, generator=generator)
        if ".modules_to_save." in name and parameter.dim() == 2:
            # Training does not part the rows of vocabulary padding, which a load leaves as zeros.
            noise *= parameter.any(1, keepdim=True)
        if name.endswith("weight_magnitude"):
            noise = 1 + 3 * noise
        parameter.copy_(parameter + noise if ".modules_to_save." in name else noise)
