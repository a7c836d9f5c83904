"""The settings of MoE layers."""

from dcp_hf.layouts.megatron.settings.draft import Draft, Gap


def add_routing(draft: Draft) -> None:
    sizes, config, routed = draft.sizes, draft.config, draft.by_layer(draft.family.routed)
    if not any(routed):
        return
    beside = draft.family.beside_experts(sizes)
    sigmoid, normalized = (
        config.get("scoring_func") == "sigmoid",
        bool(config.get("norm_topk_prob")),
    )
    draft.fields |= {
        "num_moe_experts": sizes.experts,
        "moe_ffn_hidden_size": sizes.expert_ffn,
        "moe_layer_freq": 1 if all(routed) else routed,
        "moe_router_topk": sizes.chosen,
        "moe_router_score_function": "sigmoid" if sigmoid else "softmax",
        "moe_router_pre_softmax": not sigmoid and not normalized,
        "moe_router_topk_scaling_factor": draft.number("routed_scaling_factor"),
        "moe_router_enable_expert_bias": "router_bias" in beside and sigmoid,
        "moe_shared_expert_intermediate_size": sizes.shared_ffn if "shared_up" in beside else None,
        "moe_shared_expert_gate": "shared_router" in beside,
        "moe_apply_probs_on_input": bool(config.get("weigh_expert_inputs")),
    }
    if "router_bias" in beside:
        # The bias moves in steps that bf16 scores would not show.
        draft.fields["moe_router_dtype"] = "fp32"
        if not sigmoid:
            draft.gaps.append(Gap("its router adds a bias to softmax scores"))
    # Megatron divides sigmoid scores by their sum just if there are several.
    if sigmoid and normalized != (sizes.chosen > 1):
        draft.gaps.append(Gap(f"its sigmoid router has norm_topk_prob={normalized}", "router"))

    groups, kept = draft.number("n_group"), draft.number("topk_group")
    if groups and kept and kept < groups and config.get("topk_method") != "greedy":
        draft.fields |= {"moe_router_num_groups": groups, "moe_router_group_topk": kept}
        if (summed := draft.number("group_scores")) != sizes.chosen // kept:
            draft.gaps.append(
                Gap(
                    f"it ranks a group of experts by its best {summed}, and Megatron would by its "
                    f"best {sizes.chosen // kept}",
                    "router",
                )
            )
