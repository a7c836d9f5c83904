"""Trains in a loop written for accelerate, and resumes on any number of ranks.

accelerate launch examples/train_with_accelerate.py HuggingFaceTB/SmolLM2-135M-Instruct run
"""

import runs
import torch
from accelerate import Accelerator, PartialState
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM

from dcp_hf.integrations.accelerate import Checkpointer


def train(arguments=None):
    options = runs.parser(__doc__).parse_args(arguments)
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(options.model)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    loader = DataLoader(runs.sequences(), runs.BATCH // accelerator.num_processes, shuffle=True)
    with Checkpointer(accelerator, options.run, source=options.model, keep=2) as checkpoints:
        model, optimizer, loader = checkpoints.prepare(model, optimizer, loader)
        step = checkpoints.load()
        while step < options.steps:
            for tokens in loader:
                loss = model(tokens, labels=tokens, use_cache=False).loss
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                accelerator.print(f"step {step} loss {accelerator.reduce(loss, 'mean'):.6f}")
                if step % options.save_every == 0 or step == options.steps:
                    checkpoints.save(step)
                if step == options.steps:
                    break


if __name__ == "__main__":
    train()
    PartialState().destroy_process_group()
