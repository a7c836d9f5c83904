"""This module translates `config.json` into megatron-core's settings, without importing Megatron.

Each `add_*` method translates one part of the model. Where megatron-core has no setting for what
the config asks, it records a `Mismatch` instead.
"""

import math
from typing import Any, NamedTuple

from dcp_hf.catalog import Listed
from dcp_hf.errors import Error
from dcp_hf.families import Architecture, registry, require_architecture
from dcp_hf.families.family import EXPERT_MLP, MLP, QKV, SHARED_MLP, LayerTest, never
from dcp_hf.layouts.megatron.settings import added_fields, mamba
from dcp_hf.layouts.megatron.settings.by_layer import lacking_in_stock
from dcp_hf.layouts.megatron.settings.gates_and_scales import add_gates_and_scales
from dcp_hf.layouts.megatron.settings.mechanisms import MECHANISMS
from dcp_hf.layouts.megatron.settings.rope import LLAMA3
from dcp_hf.model_config import Config

# transformers gives the norms inside latent attention an epsilon of 1e-6, and megatron-core gives
# them that of the other norms. Published models go up to this, where the two hardly differ.
LATENT_EPSILON = 1e-5
# Only some families' classes read these settings. In another family's config they have no effect.
_OPTIONAL = (
    *("partial_rotary_factor", "rotary_dim", "query_pre_attn_scalar", "hidden_activation"),
    *("scoring_func", "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group"),
    *("topk_method", "use_qk_norm", "attention_chunk_size", "attn_temperature_tuning"),
    *("glu_offset", "swiglu_alpha", "weigh_expert_inputs", "latent_norms_alike"),
)


_LIMITS_AFTER_ACTIVATION = ("expert_swiglu_limit_list", "share_expert_swiglu_limit_list")
# With these functions an expert's score does not depend on the others', as it does with softmax.
SEPARATE_SCORES = ("sigmoid", "sqrtsoftplus")


class Mismatch(NamedTuple):
    """A `Mismatch` is something that stock megatron-core computes unlike the checkpoint's model."""

    text: str
    # The component whose stock modules are then wrong, if no weight would show that.
    component: str | None = None
    # If only long sequences are affected, the length of the longest that is not.
    length: int | None = None


class Translation:
    """A `Translation` holds the settings of megatron-core that correspond to one `config.json`.

    The constructor reads the model's structure, and `translate` then fills in the settings.

    Attributes:
        config: The language model's settings, without those that its family does not read.
        attention: The roles of each layer's attention.
        roles: The roles of all layers' attention together.
        latent: Whether the model has multi-head latent attention, or compressed attention.
        mlps: The roles of each layer's MLP or experts.
        paired: Whether every layer has both an attention and an MLP.
        hybrid: Whether megatron-core builds it as a `HybridModel`, and not as a `GPTModel`.
        fields: The arguments for `TransformerConfig`.
        attributes: What megatron-core reads from a `TransformerConfig` that is not a field of it.
        arguments: The arguments for `GPTModel`.
        implied: The settings that megatron-core has no field for, but that a live model shows.
        mismatches: What stock megatron-core would compute differently for any input.
        caveats: What it would compute differently only for some inputs or layer specs.
    """

    def __init__(self, architecture: Architecture) -> None:
        self.family, self.sizes = architecture.family, architecture.sizes
        declared = {*self.family.defaults, *self.family.constants}
        self.ignored = set(_OPTIONAL) - declared if registry.is_built_in(self.family) else set()
        self.config = {k: v for k, v in self.sizes.config.items() if k not in self.ignored}
        if not self.sizes.layers:
            raise Error("config.json gives no layers: correct the file.")
        if not self.sizes.head_dim:
            raise Error("config.json gives more heads than its hidden_size: correct the file.")
        layers = range(self.sizes.layers)
        self.attention = [self.family.attention(self.sizes, layer) for layer in layers]
        self.roles = {role for roles in self.attention for role in roles}
        self.latent = not self.roles.isdisjoint({"kv_down", "kv"})
        self.mlps = [self.family.mlp_roles(self.sizes, layer) for layer in layers]
        self.paired = all(self.attention) and all(self.mlps)
        self.hybrid = not self.paired or any(
            each.role in self.family.roles for each in MECHANISMS.values()
        )
        self.fields: dict[str, Any] = {}
        self.attributes: dict[str, Any] = {}
        self.arguments: dict[str, Any] = {}
        self.implied: dict[str, Any] = {}
        self.mismatches: list[Mismatch] = []
        self.caveats: list[Mismatch] = []

    @property
    def values(self) -> dict[str, Any]:
        """All the settings together, under megatron-core's names."""
        return self.fields | self.attributes | self.arguments | self.implied

    @property
    def fixes_latent_epsilon(self) -> bool:
        """Whether the norms inside latent attention have an epsilon other than `rms_norm_eps`."""
        return self.latent and not self.config.get("latent_norms_alike")

    @property
    def shares_indexers(self) -> bool:
        """Whether some layers with latent attention reuse the choice of another layer's indexer."""
        return len({"index_q" in roles for roles in self.attention if "kv_down" in roles}) > 1

    def by_layer(self, test: LayerTest) -> list[int]:
        """Returns 1 for each layer that passes the test, and 0 for each other."""
        return [int(test(self.sizes, layer)) for layer in range(self.sizes.layers)]

    def number(self, key: str, *within: Config) -> Any:
        """Returns the number from the first of `within` or the config that sets it, or None."""
        for settings in (*within, self.config):
            if (value := settings.get(key)) is None:
                continue
            if type(value) not in (int, float) or not 0 <= value < 2**63:
                key = self.sizes.key_in_file(key)
                raise Error(
                    f"config.json sets {key} to {value!r}, but it must be a number from 0 to "
                    "2**63: correct the file."
                )
            return value
        return None

    def add_attention(self) -> None:
        """Translates the heads, the kind of attention, its softmax scale and its window."""
        sizes, fields, roles = self.sizes, self.fields, self.roles
        fields["num_attention_heads"] = sizes.heads
        fields["attention_dropout"] = self.number("attention_dropout") or 0.0
        fields["qk_layernorm"] = not roles.isdisjoint({"q_norm", "kv_norm"})
        if self.latent:
            self._add_latent_attention()
        else:
            fields |= {"num_query_groups": sizes.kv_heads, "kv_channels": sizes.head_dim}
            if "q_norm" in roles and self.family.roles["q_norm"].shape(sizes) != (sizes.head_dim,):
                self._mismatch("its query and key norms span all heads")
        if "q_gate" in roles:
            fields["attention_output_gate"] = True
        if "sinks" in roles:
            fields["softmax_type"] = "learnable"
        if "delta_alpha" in roles:
            fields |= {
                "experimental_attention_variant": "gated_delta_net",
                "linear_attention_freq": [int("delta_q" in each) for each in self.attention],
            }
        if "delta_q" in roles:
            fields |= {
                "linear_conv_kernel_dim": sizes.kernel,
                "linear_key_head_dim": sizes.key_dim,
                "linear_value_head_dim": sizes.value_dim,
                "linear_num_key_heads": sizes.key_heads,
                "linear_num_value_heads": sizes.value_heads,
            }
        if (scalar := self.number("query_pre_attn_scalar")) and scalar != sizes.head_dim:
            fields["softmax_scale"] = scalar**-0.5
        windowed = self.by_layer(self.family.windowed)
        if any(windowed) and (window := self.number("sliding_window")):
            fields["window_size"] = (window - 1, 0)
            fields["window_attn_skip_freq"] = None if all(windowed) else windowed
        self._add_attention_mismatches()

    def _add_latent_attention(self) -> None:
        sizes = self.sizes
        self.fields |= {
            "q_lora_rank": sizes.q_rank or None,
            "kv_lora_rank": sizes.kv_rank,
            "qk_head_dim": sizes.nope_dim,
            "qk_pos_emb_head_dim": sizes.rope_dim,
            "v_head_dim": sizes.v_dim,
            "kv_channels": sizes.v_dim,
        }
        if "index_q" not in self.roles:
            return
        self.fields |= {
            "experimental_attention_variant": "dsa",
            "dsa_indexer_n_heads": sizes.index_heads,
            "dsa_indexer_head_dim": sizes.index_dim,
            "dsa_indexer_topk": self.number("index_topk"),
            "dsa_indexer_loss_coeff": 0.0,
        }
        if self.shares_indexers:
            self._mismatch("some of its layers reuse another layer's indexer")
        text = (
            "its indexer takes the normalized query, so the layer spec needs a q_layernorm of its "
            "own; megatron-core 0.16's folds that norm into linear_q_up_proj"
        )
        if not self.hybrid:
            self._caveat(text, "indexer")

    def _add_attention_mismatches(self) -> None:
        config = self.config
        if config.get("use_bidirectional_attention"):
            self._mismatch("its attention is bidirectional")
        self.implied["attn_logit_softcapping"] = self.number("attn_logit_softcapping") or None
        for key in ("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"):
            if self.number(key):
                self._mismatch(f"it sets {key}")
        # Llama 4's norm has no weight, and applies where RoPE does.
        if config.get("use_qk_norm") and "q_norm" not in self.roles:
            self.fields["qk_l2_norm"] = True
            if not all(self.by_layer(self.family.rotated)):
                self._mismatch("it normalizes queries and keys only in the layers with RoPE")
        kinds = self.sizes.listed("layer_types") or ["chunked_attention"]
        if (chunk := self.number("attention_chunk_size")) and "chunked_attention" in kinds:
            text = f"its attention keeps within chunks of {chunk} tokens"
            self._caveat(text, "window", int(chunk))
        if "block_index_q" in self.roles:
            seen = self.sizes.index_block * self.sizes.index_blocks
            self._caveat(f"its indexer lets a query see {seen} tokens", "window", seen)
        if config.get("attn_temperature_tuning") and not all(self.by_layer(self.family.rotated)):
            first = self.number("floor_scale") or 1
            text = f"it scales queries from position {first} on"
            self._caveat(text, "window", int(first) - 1)

    def add_norms(self) -> None:
        """Translates the norms' epsilon, and whether they are zero-centered."""
        self.fields |= {
            "normalization": "RMSNorm",
            "layernorm_epsilon": self.number("rms_norm_eps"),
            "layernorm_zero_centered_gamma": self.family.centred("attention_norm"),
        }
        if self.fixes_latent_epsilon and (self.fields["layernorm_epsilon"] or 0) > LATENT_EPSILON:
            self._mismatch("its latent norms have an epsilon of 1e-6, and not rms_norm_eps")
        if "post_attention_norm" in self.family.norms:
            self._mismatch("a norm follows its attention, and another its MLP")
        if self.config.get("scale_embedding"):
            self._mismatch("it multiplies embeddings by the square root of hidden_size")

    def add_mlp(self) -> None:
        """Translates the MLP. The activation is left as its name in transformers."""
        name = str(self.config.get("hidden_activation") or self.config["hidden_act"])
        dense = not all(self.by_layer(self.family.routed))
        self.fields |= {
            "ffn_hidden_size": self.sizes.ffn if dense else self.sizes.expert_ffn,
            "gated_linear_unit": not self.family.roles.keys().isdisjoint({"gate", "expert_gate"}),
            "activation_func": name,
            "hidden_dropout": 0.0,
        }
        if offset := self.number("glu_offset"):
            self.fields["glu_linear_offset"] = offset
        if offset or "swiglu_limit" in self.family.defaults:
            self.fields["activation_func_clamp_value"] = self.number("swiglu_limit")
        if any(any(self.sizes.listed(key) or ()) for key in _LIMITS_AFTER_ACTIVATION):
            self._mismatch("some of its MLPs clamp their gates after the activation", "mlp")
        if "delta_alpha" in self.roles and name not in ("silu", "swish"):
            self._mismatch("its Gated DeltaNet gates by SiLU, and not by hidden_act", "mlp")
        if self.number("swiglu_alpha") not in (None, 1.702):
            self._mismatch("its swiglu_alpha is not 1.702", "mlp")

    def add_biases(self) -> None:
        """Translates the biases. Megatron has none, only Q, K and V's, or every linear layer's."""
        family, routed = self.family, self.by_layer(self.family.routed)
        linear = self.roles & {*QKV, "o", "q_down", "q_up", "kv_down", "kv_up"}
        linear |= {*MLP, "router", *EXPERT_MLP, *SHARED_MLP} & set().union(*self.mlps)
        biased = linear.intersection(family.biased(self.sizes))
        self.fields |= {"add_bias_linear": biased == linear, "add_qkv_bias": biased >= set(QKV)}
        if biased not in (set(), set(QKV), linear):
            self._mismatch(f"it has biases on these layers alone: {', '.join(sorted(biased))}")
        if biased == linear and any(routed):
            self.fields["expert_tensor_parallel_size"] = 1

    def add_routing(self) -> None:
        """Translates the experts and their router, if the model has any."""
        sizes, config, routed = (self.sizes, self.config, self.by_layer(self.family.routed))
        if not any(routed):
            return
        beside = self.family.beside_experts(sizes)
        shared_width = sizes.shared_ffn if "shared_up" in beside else None
        separate = config.get("scoring_func") in SEPARATE_SCORES
        scores = config["scoring_func"] if separate else "softmax"
        normalized = bool(config.get("norm_topk_prob"))
        self.fields |= {
            "num_moe_experts": sizes.experts,
            "moe_ffn_hidden_size": sizes.expert_ffn,
            "moe_layer_freq": 1 if all(routed) else routed,
            "moe_router_topk": sizes.chosen,
            "moe_router_score_function": scores,
            "moe_router_pre_softmax": not separate and not normalized,
            "moe_router_topk_scaling_factor": self.number("routed_scaling_factor"),
            "moe_router_enable_expert_bias": "router_bias" in beside and separate,
            "moe_shared_expert_intermediate_size": shared_width,
            "moe_shared_expert_gate": "shared_router" in beside,
            "moe_apply_probs_on_input": bool(config.get("weigh_expert_inputs")),
        }
        if "latent_down" in beside:
            self.fields["moe_latent_size"] = sizes.expert_hidden
        if "router_bias" in beside:
            # The bias moves in steps that bf16 scores would not show.
            self.fields["moe_router_dtype"] = "fp32"
            if not separate:
                self._mismatch("its router adds a bias to softmax scores")
        # Megatron divides separate scores by their sum if and only if several experts are chosen.
        if separate and normalized != (sizes.chosen > 1):
            self._mismatch(f"its {scores} router has norm_topk_prob={normalized}", "router")
        if count := sum(hashed := self.by_layer(self.family.hashed)):
            self.fields |= {"moe_num_hash_layers": count, "hash_moe_vocab_size": sizes.vocab}
            if not all(hashed[:count]):
                self._mismatch("its layers that route by token are not the first ones")

        groups, kept = self.number("n_group"), self.number("topk_group")
        if groups and kept and kept < groups and config.get("topk_method") != "greedy":
            self.fields |= {"moe_router_num_groups": groups, "moe_router_group_topk": kept}
            if (summed := self.number("group_scores")) != sizes.chosen // kept:
                self._mismatch(
                    f"it ranks a group of experts by its best {summed}, and Megatron would by its "
                    f"best {sizes.chosen // kept}",
                    "router",
                )

    def add_rope(self) -> None:
        """Translates `rope_parameters`, or the older `rope_scaling` and `rope_theta`."""
        if "kv" in self.roles:
            return  # Compressed attention has RoPEs of its own.
        if self.family.rotated is never:
            self.arguments["position_embedding_type"] = "none"
            self.implied["rotary_base"] = 10_000
            return
        rope = self._rope_parameters()
        kind = rope.get("rope_type") or rope.get("type") or "default"
        kind = "yarn" if kind == "deepseek_yarn" else kind
        base = self.number("rope_theta", rope)
        self.arguments |= {"position_embedding_type": "rope", "rotary_base": base}
        if self.latent:
            self.fields |= {"rope_type": "rope", "rotary_base": base, "rotary_scaling_factor": 1.0}
        else:
            self.fields["rotary_interleaved"] = bool(self.sizes.rope_interleaved)
            self.arguments["rotary_percent"] = self._rotary_share(rope)
        if not all(rotated := self.by_layer(self.family.rotated)):
            self.fields["no_rope_freq"] = [1 - each for each in rotated]

        # Phi-3's files once called longrope "yarn".
        if "long_factor" in rope or (self.config.get("longrope_only") and kind != "default"):
            self._mismatch("its RoPE scaling is longrope", "rope")
        elif kind == "yarn":
            self._add_yarn(rope)
        elif kind == "dynamic":
            text = "its RoPE is rescaled beyond max_position_embeddings"
            self._caveat(text, "rope", self.arguments["max_sequence_length"])
        elif kind == "linear" and not self.latent:
            self.arguments["seq_len_interpolation_factor"] = self._required("factor", rope)
        elif kind == "llama3" and not self.latent:
            factor = self._required("factor", rope)
            self.arguments |= {"rope_scaling": True, "rope_scaling_factor": factor}
            self.implied |= {key: self.number(key, rope) or usual for key, usual in LLAMA3.items()}
            if unusual := [key for key, usual in LLAMA3.items() if self.number(key, rope) != usual]:
                self._mismatch(
                    f"its RoPE scaling has another {' and '.join(unusual)} than Llama 3's"
                )
        elif kind not in ("default", "mrope"):
            self._mismatch(f"its RoPE scaling is {kind}", "rope")
        if self.number("llama_4_scaling_beta", rope):
            first = int(self._required("original_max_position_embeddings", rope))
            self._caveat(f"it scales queries from position {first} on", "window", first)
        self._add_multimodal_rope(rope, scaled=kind in ("yarn", "llama3"))

    def _rope_parameters(self) -> Config:
        """Returns RoPE's settings. If they differ by kind of layer, it returns full attention's."""
        config = self.config
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        by_kind = isinstance(rope, dict) and "full_attention" in rope
        full, local = (
            (rope["full_attention"], rope.get("sliding_attention")) if by_kind else (rope, {})
        )
        if by_kind and full is None:
            # Only the sliding-window layers have RoPE.
            full, by_kind = local or {}, False
        for each in (full, local or {}):
            if not isinstance(each, dict):
                raise Error(
                    f"config.json's RoPE settings are {each!r}, no object: correct the file."
                )
        if (base := config.get("rope_local_base_freq")) or by_kind:
            local = {"rope_type": "default", "rope_theta": base} | (local or {})
            usual = {"rope_type": "default", "rope_theta": config["rope_theta"]} | full
            if local != usual and any(self.by_layer(self.family.windowed)):
                component = "layers" if self.family.layer_sizes else None
                self._mismatch("its sliding-window layers have a RoPE of their own", component)
        return full

    def _rotary_share(self, rope: Config) -> float:
        """Returns the fraction of each head that RoPE rotates."""
        share = self.number("partial_rotary_factor", rope, self.sizes.config)
        if "partial_rotary_factor" in self.ignored:
            return 1.0
        rotated = self.number("rotary_dim") or self.sizes.head_dim
        return float(share or rotated / self.sizes.head_dim)

    def _required(self, key: str, rope: Config) -> Any:
        if not (value := self.number(key, rope)):
            raise Error(
                f"config.json's RoPE scaling lacks {key}: restore the model's own config.json."
            )
        return value

    def _add_yarn(self, rope: Config) -> None:
        longest = self.arguments["max_sequence_length"]
        # For this one setting, transformers prefers the value beside RoPE's object.
        original = self.number("original_max_position_embeddings", self.config, rope) or longest
        factor = self.number("factor", rope) or longest / original
        mscale, all_dims = (self.number("mscale", rope), self.number("mscale_all_dim", rope) or 0.0)
        stated = self.number("attention_factor", rope)
        if factor > 1 and (stated or not (mscale and all_dims)):
            # Megatron multiplies by (1 + slope * mscale) / (1 + slope * mscale_all_dim).
            slope = 0.1 * math.log(factor)
            mscale = round(((stated or 1 + slope) * (1 + slope * all_dims) - 1) / slope, 12)
        fields = {
            "rotary_scaling_factor": factor,
            "original_max_position_embeddings": original,
            "beta_fast": self.number("beta_fast", rope) or 32.0,
            "beta_slow": self.number("beta_slow", rope) or 1.0,
            "mscale": 1.0 if mscale is None else mscale,
            "mscale_all_dim": all_dims,
        }
        truncated = bool(rope.get("truncate", True))
        if self.latent:
            self.fields |= {"rope_type": "yarn", **fields}
            if not truncated:
                self._mismatch("its YaRN does not truncate, in latent attention", "rope")
            return
        if self.config.get("rope_local_base_freq") and any(self.by_layer(self.family.windowed)):
            self._mismatch("its YaRN spares the sliding-window layers", "rope")
        fields["correction_range_round_to_int"] = truncated
        self.attributes |= {f"yarn_{key}": value for key, value in fields.items()}
        self.arguments["position_embedding_type"] = "yarn"
        if self.fields["rotary_interleaved"] or self.arguments["rotary_percent"] != 1:
            self._mismatch("it has YaRN on a partial or interleaved RoPE", "rope")

    def _add_multimodal_rope(self, rope: Config, *, scaled: bool) -> None:
        """Translates the axes for time, height and width. For text, the three are equal."""
        sections = rope.get("mrope_section") or self.config.get("mrope_section")
        if not sections or not self.family.towers or self.config.get("one_position_axis"):
            return
        if not isinstance(sections, list):
            raise Error(
                f"config.json's mrope_section is {sections!r}, not a list: correct the file."
            )
        # megatron-core's multimodal RoPE fails with `rotary_interleaved`.
        if scaled or self.config.get("mrope_interleaved") or self.sizes.rope_interleaved:
            how = "is scaled" if scaled else "interleaves its axes or its pairs"
            self._caveat(f"its multimodal RoPE {how}; the plain RoPE given here suits text only")
        else:
            self.fields["mrope_section"] = list(sections)
            self.arguments["position_embedding_type"] = "mrope"

    def add_mechanisms(self) -> None:
        """Translates the mechanisms that have a file in `mechanisms/`."""
        for name, mechanism in MECHANISMS.items():
            if mechanism.role in self.family.roles:
                mechanism.translate(self)
                self.mismatches += (Mismatch(text, name) for text in mechanism.lacking(self))

    def _mismatch(self, text: str, component: str | None = None) -> None:
        self.mismatches.append(Mismatch(text, component))

    def _caveat(self, text: str, component: str | None = None, length: int | None = None) -> None:
        self.caveats.append(Mismatch(text, component, length))


def translate(config: Config) -> Translation:
    """Returns the settings with which megatron-core computes what `config` describes."""
    architecture = require_architecture(Listed({}, config))
    result = Translation(architecture)
    result.fields |= {"num_layers": result.sizes.layers, "hidden_size": result.sizes.hidden}
    result.arguments |= {
        "max_sequence_length": result.number("max_position_embeddings") or 2048,
        "share_embeddings_and_output_weights": architecture.tied,
    }
    result.implied |= added_fields.expected(result.family, result.sizes)
    result.add_attention()
    mamba.add_mamba(result)
    result.add_norms()
    result.add_mlp()
    result.add_biases()
    result.add_routing()
    result.add_rope()
    result.add_mechanisms()
    result.mismatches += (Mismatch(*each) for each in lacking_in_stock(result))
    result.mismatches += map(Mismatch, add_gates_and_scales(result))
    return result
