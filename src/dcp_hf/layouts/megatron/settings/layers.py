"""The settings of attention, norms and the MLP."""

from dcp_hf.layouts.megatron.settings.draft import Draft, Gap

_QKV, _MLP = {"q", "k", "v"}, {"gate", "up", "down"}
# transformers gives the norms inside latent attention an epsilon of 1e-6, and megatron-core gives
# them that of the other norms. Published models go up to this, where the two hardly differ.
LATENT_EPSILON = 1e-5


def add_attention(draft: Draft) -> None:
    sizes, fields, roles = draft.sizes, draft.fields, draft.roles
    fields["num_attention_heads"] = sizes.heads
    fields["attention_dropout"] = draft.number("attention_dropout") or 0.0
    fields["qk_layernorm"] = not roles.isdisjoint({"q_norm", "kv_norm"})
    if draft.latent:
        _add_latent(draft)
    else:
        fields |= {"num_query_groups": sizes.kv_heads, "kv_channels": sizes.head_dim}
        if "q_norm" in roles and draft.family.roles["q_norm"].shape(sizes) != (sizes.head_dim,):
            draft.gaps.append(Gap("its query and key norms span all heads"))
    if "q_gate" in roles:
        fields["attention_output_gate"] = True
    if "sinks" in roles:
        fields["softmax_type"] = "learnable"
    if "delta_q" in roles:
        fields |= {
            "experimental_attention_variant": "gated_delta_net",
            "linear_attention_freq": [int("delta_q" in each) for each in draft.attention],
            "linear_conv_kernel_dim": sizes.kernel,
            "linear_key_head_dim": sizes.key_dim,
            "linear_value_head_dim": sizes.value_dim,
            "linear_num_key_heads": sizes.key_heads,
            "linear_num_value_heads": sizes.value_heads,
        }
    if (scalar := draft.number("query_pre_attn_scalar")) and scalar != sizes.head_dim:
        fields["softmax_scale"] = scalar**-0.5
    windowed = draft.by_layer(draft.family.windowed)
    if any(windowed) and (window := draft.number("sliding_window")):
        fields["window_size"] = (window - 1, 0)
        fields["window_attn_skip_freq"] = None if all(windowed) else windowed
    _add_attention_gaps(draft)


def _add_latent(draft: Draft) -> None:
    sizes = draft.sizes
    draft.fields |= {
        "q_lora_rank": sizes.q_rank or None,
        "kv_lora_rank": sizes.kv_rank,
        "qk_head_dim": sizes.nope_dim,
        "qk_pos_emb_head_dim": sizes.rope_dim,
        "v_head_dim": sizes.v_dim,
        "kv_channels": sizes.v_dim,
    }
    if "index_q" not in draft.roles:
        return
    draft.fields |= {
        "experimental_attention_variant": "dsa",
        "dsa_indexer_n_heads": sizes.index_heads,
        "dsa_indexer_head_dim": sizes.index_dim,
        "dsa_indexer_topk": draft.number("index_topk"),
        "dsa_indexer_loss_coeff": 0.0,
    }
    if not all("index_q" in roles for roles in draft.attention):
        draft.gaps.append(Gap("some of its layers reuse another layer's indexer"))
    text = (
        "its indexer takes the normalized query, so the layer spec needs a q_layernorm of its own; "
        "megatron-core 0.16's folds that norm into linear_q_up_proj"
    )
    draft.limits.append(Gap(text, "indexer"))


def _add_attention_gaps(draft: Draft) -> None:
    config = draft.config
    if config.get("use_bidirectional_attention"):
        draft.gaps.append(Gap("its attention is bidirectional"))
    draft.implied["attn_logit_softcapping"] = draft.number("attn_logit_softcapping") or None
    for key in ("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"):
        if draft.number(key):
            draft.gaps.append(Gap(f"it sets {key}"))
    # Llama 4's norm has no weight, and applies where RoPE does.
    if config.get("use_qk_norm") and "q_norm" not in draft.roles:
        draft.fields["qk_l2_norm"] = True
        if not all(draft.by_layer(draft.family.rotated)):
            draft.gaps.append(Gap("it normalizes queries and keys only in the layers with RoPE"))
    kinds = draft.sizes.listed("layer_types") or ["chunked_attention"]
    if (chunk := draft.number("attention_chunk_size")) and "chunked_attention" in kinds:
        text = f"its attention keeps within chunks of {chunk} tokens"
        draft.limits.append(Gap(text, "window", int(chunk)))
    if config.get("attn_temperature_tuning") and not all(draft.by_layer(draft.family.rotated)):
        first = draft.number("floor_scale") or 1
        text = f"it scales queries from position {first} on"
        draft.limits.append(Gap(text, "window", int(first) - 1))


def add_norms(draft: Draft) -> None:
    draft.fields |= {
        "normalization": "RMSNorm",
        "layernorm_epsilon": draft.number("rms_norm_eps"),
        "layernorm_zero_centered_gamma": draft.family.centred("attention_norm"),
    }
    if draft.latent and (draft.fields["layernorm_epsilon"] or 0) > LATENT_EPSILON:
        draft.gaps.append(Gap("its latent norms have an epsilon of 1e-6, and not rms_norm_eps"))
    if "post_attention_norm" in draft.family.norms:
        draft.gaps.append(Gap("a norm follows its attention, and another its MLP"))
    if draft.config.get("scale_embedding"):
        draft.gaps.append(Gap("it multiplies embeddings by the square root of hidden_size"))


def add_mlp(draft: Draft) -> None:
    """The activation is given by its name in transformers."""
    name = str(draft.config.get("hidden_activation") or draft.config["hidden_act"])
    dense = not all(draft.by_layer(draft.family.routed))
    draft.fields |= {
        "ffn_hidden_size": draft.sizes.ffn if dense else draft.sizes.expert_ffn,
        "gated_linear_unit": True,
        "activation_func": name,
        "hidden_dropout": 0.0,
    }
    if offset := draft.number("glu_offset"):
        limit = draft.number("swiglu_limit")
        draft.fields |= {"glu_linear_offset": offset, "activation_func_clamp_value": limit}
    if "delta_q" in draft.roles and name not in ("silu", "swish"):
        draft.gaps.append(Gap("its Gated DeltaNet gates by SiLU, and not by hidden_act", "mlp"))
    if draft.number("swiglu_alpha") not in (None, 1.702):
        draft.gaps.append(Gap("its swiglu_alpha is not 1.702", "mlp"))


def add_biases(draft: Draft) -> None:
    """Megatron has biases on Q, K and V, or on every linear layer."""
    family, routed = draft.family, draft.by_layer(draft.family.routed)
    linear = draft.roles & {*_QKV, "o", "q_down", "q_up", "kv_down", "kv_up"}
    linear |= set() if all(routed) else _MLP
    if any(routed):
        shared = {f"shared_{role}" for role in _MLP}.intersection(
            family.beside_experts(draft.sizes)
        )
        linear |= {"router", *(f"expert_{role}" for role in _MLP), *shared}
    biased = linear.intersection(family.biased(draft.sizes))
    draft.fields |= {"add_bias_linear": biased == linear, "add_qkv_bias": biased >= _QKV}
    if biased not in (set(), _QKV, linear):
        draft.gaps.append(Gap(f"it has biases on these layers alone: {', '.join(sorted(biased))}"))
    if biased == linear and any(routed):
        draft.fields["expert_tensor_parallel_size"] = 1
