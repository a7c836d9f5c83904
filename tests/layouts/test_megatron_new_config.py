"""A Megatron model without a source or a config, saved and then run by transformers."""

import pytest
import torch
import transformers

import dcp_hf
from harness import worlds
from tests.support import zoo
from tests.support.models import SETTINGS, TOKENS
from tests.support.saving import read_json, refused, save

SIZES = SETTINGS["llama"] | {"num_hidden_layers": 2, "model_type": "llama"}
EXPERTS = {"num_moe_experts": 4, "moe_ffn_hidden_size": 20, "moe_router_topk": 2}
SHARED = EXPERTS | {"moe_shared_expert_intermediate_size": 40, "moe_layer_freq": [0, 1]}
SIGMOID = {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_topk_scaling_factor": 1.5,
}
LATENT = SETTINGS["deepseek_v3"] | {"model_type": "deepseek_v3", "num_hidden_layers": 2}
SOFTMAX = {"moe_router_score_function": "softmax", "moe_router_enable_expert_bias": False}
# The expected model type, the config from which the model's sizes come, its other fields of
# `TransformerConfig`, and its other arguments of `GPTModel`.
CASES = [
    ("llama", SIZES, {"layernorm_epsilon": 0.1, "kv_channels": 6}, {"rotary_base": 50}),
    ("llama", SIZES, {"add_bias_linear": True}, {"share_embeddings_and_output_weights": True}),
    ("llama", SIZES, {"activation_func": torch.nn.functional.gelu}, {"rope_scaling": True}),
    ("mistral", SIZES, {"window_size": (2, 0)}, {}),
    ("qwen2", SIZES, {"add_qkv_bias": True}, {"seq_len_interpolation_factor": 2}),
    ("qwen3", SIZES, {"qk_layernorm": True}, {"vocab_size": 128}),
    ("phi3", SIZES, {"kv_channels": 8}, {"rotary_percent": 0.5}),
    ("ernie4_5", SIZES, {"rotary_interleaved": True}, {}),
    ("mixtral", SIZES, EXPERTS, {}),
    ("qwen3_moe", SIZES, EXPERTS | {"qk_layernorm": True, "moe_layer_freq": 2}, {}),
    ("qwen3_moe", SIZES, EXPERTS | {"qk_layernorm": True, "moe_router_pre_softmax": True}, {}),
    ("qwen2_moe", SIZES, SHARED | {"moe_shared_expert_gate": True}, {}),
    ("glm4_moe", SIZES, SHARED | SIGMOID | {"add_qkv_bias": True}, {}),
    ("deepseek_v3", LATENT, {}, {}),
    ("deepseek_v2", LATENT | {"n_group": 1}, SOFTMAX | {"moe_router_pre_softmax": True}, {}),
    *(
        (name, zoo.ZOO[name].settings | {"model_type": name}, {}, {})
        for name in ("gpt_oss", "qwen3_next")
    ),
]
REFUSED = {
    "gated_linear_unit is False": ({"gated_linear_unit": False}, {}),
    "position_embedding_type": ({}, {"position_embedding_type": "learned_absolute"}),
    "softmax_scale": ({"softmax_scale": 0.3}, {}),
    "moe_shared_expert": (SHARED, {}),
}


def random_model(sizes, fields, arguments, **parallel):
    from harness import cpu_megatron

    parallel = cpu_megatron.Parallel(config=fields, arguments=arguments, **parallel)
    chunks = cpu_megatron.build(sizes, parallel)
    torch.manual_seed(0)
    for tensor in cpu_megatron.weights(chunks).values():
        tensor.normal_(float(tensor.ndim == 1), 0.2)
    return chunks, cpu_megatron.logits(chunks, TOKENS)


def save_all(root):
    results = []
    for number, (_, *case) in enumerate(CASES):
        chunks, logits = random_model(*case)
        save(dcp_hf.megatron.state_dict(chunks), root / str(number))
        results.append(logits)
    return results


def test_the_config_makes_transformers_compute_the_models_logits(tmp_path):
    (results,) = worlds.run(1, save_all, tmp_path)
    for number, ((model_type, *_), logits) in enumerate(zip(CASES, results, strict=True)):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / str(number))
        assert model.config.model_type == model_type
        assert (zoo.logits_of(model) - logits).abs().max() < 2e-4, number


def start_runs(root):
    messages = {}
    for named, case in REFUSED.items():
        chunks, _ = random_model(SIZES, *case)
        with dcp_hf.Checkpointer(root) as run, pytest.raises(dcp_hf.Error) as error:
            run.load({"model": chunks})
        messages[named] = str(error.value), refused(dcp_hf.megatron.state_dict(chunks), root)
    return messages


def test_a_model_of_no_family_is_refused_before_it_is_trained(tmp_path):
    for named, messages in worlds.run(1, start_runs, tmp_path)[0].items():
        assert all(named in message and "no family's" in message for message in messages)
    assert not list(tmp_path.iterdir())


def save_stages(root):
    chunks, logits = random_model(SIZES, SHARED | SIGMOID, {"rotary_base": 50}, pp=2)
    with dcp_hf.Checkpointer(root, config={"eos_token_id": 7}) as run:
        assert run.load({"model": chunks}) == 0
        run.save(1, {"model": chunks})
    return logits


def test_stages_with_different_layers_agree_and_take_the_callers_fields(tmp_path):
    _, logits = worlds.run(2, save_stages, tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "step-1")
    assert (zoo.logits_of(model) - logits).abs().max() < 2e-4
    assert read_json(tmp_path / "step-1" / "config.json")["eos_token_id"] == 7
