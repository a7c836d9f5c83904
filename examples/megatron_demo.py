"""Loads a checkpoint into tensor-parallel megatron-core, and saves it. See scripts/demo."""

import argparse

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers

import dcp_hf
from harness import cpu_megatron

TOLERANCE = 1e-3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="In one sentence, why is the sky blue?")
    parser.add_argument("--out", default=".demo", help="the folder to save to, or to overwrite")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo")
    ranks, first = dist.get_world_size(), dist.get_rank() == 0

    config = transformers.AutoConfig.from_pretrained(options.model)
    multiple = 128 * ranks
    padded = -(-config.vocab_size // multiple) * multiple
    # It takes its settings from dcp_hf.megatron.config.
    model = cpu_megatron.build(config, cpu_megatron.Parallel(tp=ranks), vocab=padded)

    reader = dcp_hf.HFReader(options.model)
    dcp.load(dcp_hf.megatron.state_dict(model), storage_reader=reader)

    reports = [None] * ranks
    dist.all_gather_object(reports, reader.report)
    if first:
        print(f"\n{options.model} in megatron-core, TP={ranks}")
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
        logits = cpu_megatron.logits(model, tokens)[..., : config.vocab_size]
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
