"""Loads a checkpoint into tensor-parallel megatron-core, and saves it. See scripts/demo."""

import argparse
import math
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers

import dcp_hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-3


def on_cpu(config, tp, vocab):
    # Importing it patches megatron-core to run without CUDA.
    from harness import cpu_megatron

    sizes = cpu_megatron.Parallel(tp=tp, dp=dist.get_world_size() // tp)
    # It takes its settings from dcp_hf.megatron.config.
    (model,) = cpu_megatron.build(config, sizes, vocab=vocab)
    return model


def on_cuda(config, tp, vocab):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    parallel_state.initialize_model_parallel(tp)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    settings, arguments = dcp_hf.megatron.config(
        config,
        tp=tp,
        params_dtype=torch.float32,
        bf16=False,
        transformer_impl="local",
        perform_initialization=False,
    )
    spec = get_gpt_decoder_block_spec(settings, False, normalization="RMSNorm")
    model = GPTModel(settings, spec, parallel_output=False, **arguments | {"vocab_size": vocab})
    return model.cuda().eval()


@torch.no_grad()
def logits_of(model, tokens):
    device = next(model.parameters()).device
    positions = torch.arange(tokens.shape[1], device=device).expand_as(tokens)
    return model(tokens.to(device), positions, None).cpu()


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--prompt", default="In one sentence, why is the sky blue?")
    parser.add_argument("--out", default=".demo", help="the folder to save to, or to overwrite")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser.parse_args()


def main():
    options = parse()
    transformers.logging.disable_progress_bar()
    if cuda := options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo")
    ranks, first = dist.get_world_size(), dist.get_rank() == 0

    config = transformers.AutoConfig.from_pretrained(options.model)
    # The ranks that the heads cannot be split among are data-parallel replicas.
    tp = math.gcd(ranks, config.num_key_value_heads)
    padded = math.ceil(config.vocab_size / (128 * tp)) * 128 * tp
    model = (on_cuda if cuda else on_cpu)(config, tp, padded)

    reader = dcp_hf.HFReader(options.model)
    dcp.load(dcp_hf.megatron.state_dict(model), storage_reader=reader)

    reports = [None] * ranks
    dist.all_gather_object(reports, reader.report)
    if first:
        print(f"\n{options.model} in megatron-core, TP={tp}, DP={ranks // tp}, {options.device}")
        for rank, report in enumerate(reports):
            print(
                f"  rank {rank}: read {report.bytes_moved / 1e6:.1f} MB for shards of "
                f"{report.bytes_needed / 1e6:.1f} MB, in {report.requests} requests"
            )

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": options.prompt}]
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = prompt = tokens["input_ids"]
    for _ in range(48):
        logits = logits_of(model, tokens)[..., : config.vocab_size]
        chosen = logits[:, -1:].argmax(-1)
        tokens = torch.cat([tokens, chosen], 1)
        if chosen == tokenizer.eos_token_id or tokenizer.decode(chosen[0]).endswith("."):
            break

    # The model computes in fp32, which holds the published dtype exactly.
    writer = dcp_hf.HFWriter(options.out, source=reader, dtype=config.dtype, overwrite=True)
    saved = dcp.save(dcp_hf.megatron.state_dict(model), storage_writer=writer).storage_data
    dist.destroy_process_group()

    if first:
        reference = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32
        )
        with torch.no_grad():
            expected = reference(tokens[:, :-1]).logits
        difference = (logits - expected).abs().max()
        answer = tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)
        print(
            f"Largest logit difference from transformers: {difference:.1e} "
            f"(logits reach {expected.abs().max():.0f})"
        )
        print(f"Prompt: {options.prompt}\nAnswer: {answer}")

        reopened = transformers.AutoModelForCausalLM.from_pretrained(options.out).state_dict()
        transformers.AutoTokenizer.from_pretrained(options.out)
        original = reference.state_dict()
        same = sum(torch.equal(reopened[name].float(), original[name]) for name in original)
        print(
            f"\nSaved {saved.bytes_moved / 1e6:.1f} MB to {options.out} in {saved.seconds:.1f} s. "
            f"from_pretrained finds {same} of {len(original)} tensors equal to the original's."
        )
        if same < len(original):
            raise SystemExit("The saved folder differs from the original.")
        if not difference < TOLERANCE:
            raise SystemExit(f"The logits differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
