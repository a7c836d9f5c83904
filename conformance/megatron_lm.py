"""The launcher with Megatron-LM's own training loop, on CPU ranks. Arguments choose checks.

By default the script is `harness/pretrain_script.py`, on the megatron-core that is installed. If
MEGATRON_LM names a checkout, its `pretrain_gpt.py` and its `megatron` are run instead.
"""

import os
import runpy
import shutil
import signal
import sys
from pathlib import Path

if CHECKOUT := os.environ.get("MEGATRON_LM"):
    sys.path.insert(0, CHECKOUT)
    os.environ["PYTHONPATH"] = os.pathsep.join([CHECKOUT, os.environ["PYTHONPATH"]])

from harness import pretrain_jobs

# isort: split
import torch
import transformers

import dcp_hf
from harness.pretrain_jobs import assert_close, loss_in_transformers, steps_in
from tests.support import models, zoo

OWN_SCRIPT = Path(pretrain_jobs.__file__).with_name("pretrain_script.py")
SCRIPT = str(Path(CHECKOUT, "pretrain_gpt.py") if CHECKOUT else OWN_SCRIPT)
# No flag here describes the model.
COMMON = """
    --data-path data --split 1,0,0 --tokenizer-type NullTokenizer --num-workers 0 --seq-length 16
    --micro-batch-size 2 --global-batch-size 4 --train-iters 6 --lr 0.01 --lr-warmup-iters 1
    --save-interval 2 --eval-iters 0 --eval-interval 100 --log-interval 100
    --distributed-backend gloo --use-cpu-initialization --no-one-logger --no-rope-fusion
    --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion --moe-token-dispatcher-type allgather
"""
SIZES = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 32"
SCRATCH = f"""
    {SIZES} --vocab-size 100 --swiglu --normalization RMSNorm --position-embedding-type rope
    --disable-bias-linear --qk-layernorm --rotary-base 50 --init-method-std 0.2
"""
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
SMALL = {"vocab_size": 104, "num_hidden_layers": 2}


def launch(flags, launcher):
    if launcher:
        sys.argv = ["", SCRIPT, *flags]
        runpy.run_module("dcp_hf.integrations.megatron_lm", run_name="__main__")
    else:
        sys.argv = [SCRIPT, *flags]
        runpy.run_path(SCRIPT, run_name="__main__")


def job(flags, ranks=1, *, launcher=True, **options):
    flags = f"{COMMON} {flags}".split()
    loop = "megatron.training.training"
    return pretrain_jobs.run(ranks, loop, launch, flags, launcher, **options)


def refusal(flags):
    refused = job(flags, may_fail=True)
    assert not refused.losses, "it has trained"
    return refused.failure


def killed_and_resumed(root):
    models.save(root / "model", "qwen3_moe", **SMALL)
    flags = """--load model --bf16 --use-distributed-optimizer --hidden-dropout 0.1
        --expert-model-parallel-size 2 --async-save --save-retain-interval 4"""
    unbroken = job(f"{flags} --save unbroken", 2)
    killed = job(f"{flags} --save run", 2, stop=(signal.SIGKILL, 5))
    resumed = job(f"{flags} --save run", 2)
    assert killed.losses == unbroken.losses[:5]
    # The kill may have come before the save of step 4 was complete.
    assert resumed.losses in (unbroken.losses[2:], unbroken.losses[4:])
    assert steps_in(root / "run") == steps_in(root / "unbroken") == [4, 6]


def master_weights_of_a_source(root):
    models.save(root / "model", "llama", **SMALL)
    done = job("--load model --bf16 --use-distributed-optimizer --exit-interval 2")
    # The first learning rate is 0, so that step only copies the masters over the parameters.
    assert_close(done.losses[1], loss_in_transformers("model", done.batches[1]), 0.03)


def resumed_at_other_layouts(root):
    models.save(root / "model", "llama", **SMALL)
    flags = "--load model --finetune --no-load-optim --no-load-rng"
    unbroken = job(flags)
    assert_close(unbroken.losses[0], loss_in_transformers("model", unbroken.batches[0]))
    flags += f" --save file://{root}/run"
    first = job(f"{flags} {TP} --exit-interval 3", 2)
    shutil.rmtree("model")
    second = job(f"{flags} {PP} --exit-signal-handler", 2, stop=(signal.SIGTERM, 1))
    third = job(f"{flags} --use-distributed-optimizer", 2)
    assert [len(each.losses) for each in (first, second, third)] == [3, 2, 1]
    assert_close(first.losses + second.losses + third.losses, unbroken.losses)
    assert_close(unbroken.losses[5], loss_in_transformers("run/step-5", unbroken.batches[5]))


def flags_of_each_family(root):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
    llama3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0}
    llama3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    for family, changes in [
        ("llama", {"rope_scaling": llama3, "hidden_act": "gelu", "rms_norm_eps": 0.01}),
        ("mistral", {"sliding_window": 3}),
        ("qwen2", {"tie_word_embeddings": True, "rope_scaling": yarn}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("deepseek_v3", {"num_nextn_predict_layers": 0, "rope_scaling": yarn}),
        ("glm4_moe", {"num_nextn_predict_layers": 0}),
        ("gpt_oss", {}),
    ]:
        (models if family in models.SETTINGS else zoo).save(root / family, family, **changes)
        done = job(f"--pretrained-checkpoint {family} --exit-interval 1")
        assert_close(done.losses, [loss_in_transformers(family, done.batches[0])])


def from_scratch(root):
    flags = f"{SCRATCH} --load run --save run"
    unbroken = job(f"{SCRATCH} --save unbroken {TP}", 2)
    job(f"{flags} {TP}", 2, stop=(signal.SIGKILL, 3))
    assert job(f"{flags} {TP} --exit-interval 4", 2).losses == unbroken.losses[2:4]
    done = job(f"{flags} {NO_DROPOUT}")
    assert_close(done.losses[0], loss_in_transformers("run/step-4", done.batches[0]))
    assert transformers.AutoConfig.from_pretrained("run/step-6").model_type == "qwen3"
    assert "no family's config.json" in refusal(f"{SIZES} --vocab-size 100 --save gpt2")


def choices_of_a_start(root):
    models.save(root / "model", "llama", **SMALL)
    first = job("--load run --pretrained-checkpoint model --save run")
    assert job("--load run --ckpt-step 2 --save fork").losses == first.losses[2:]
    assert job("--load run/step-4").losses == first.losses[4:]
    afresh = job("--load run/step-4 --no-load-optim")
    assert afresh.losses[0] == first.losses[4]
    assert afresh.losses[1] != first.losses[5]
    tuned = job("--load run --finetune --save tuned --no-save-optim --exit-interval 1")
    assert tuned.batches == first.batches[:1]
    assert_close(tuned.losses, [loss_in_transformers("run/step-6", tuned.batches[0])])
    assert not list(root.glob("tuned/step-1/training_state/exp_avg*"))
    assert "--no-load-optim" in refusal("--load tuned")
    back = job("--load run --save run --ckpt-step 2 --lr 0 --override-opt-param-scheduler")
    assert back.batches == first.batches[2:]
    assert_close(back.losses[-1], loss_in_transformers("run/step-2", back.batches[-1]))

    done = job('--load model --save long --exit-interval 2 --hf-config {"rope_theta":50.0}')
    assert abs(done.losses[0] - first.losses[0]) > 1e-3
    assert "rotary_base is 7" in refusal('--load long --hf-config {"rope_theta":7.0}')
    done = job("--load long --exit-interval 3")
    assert_close(done.losses, [loss_in_transformers("long/step-2", done.batches[0])])


def from_megatrons_own_format(root):
    flags = f"{SCRATCH} {NO_DROPOUT} --no-save-rng --no-load-rng"
    native = job(f"{flags} --save native", launcher=False)
    done = job(f"{flags} --load native --ckpt-step 2 --save run --exit-interval 4")
    assert (
        done.losses + job(f"{flags} --load native --ckpt-step 2 --save run").losses
        == (native.losses[2:])
    )
    assert_close(native.losses[4], loss_in_transformers("run/step-4", native.batches[4]))
    assert "no checkpoint that Megatron finds" in refusal(f"{flags} --load native/iter_0000002")
    tuned = job(f"{flags} --pretrained-checkpoint native --exit-interval 1")
    assert tuned.losses == job(f"{flags} --load native --finetune --exit-interval 1").losses
    assert len(tuned.losses) == 1


def from_another_trainer(root):
    models.save(root / "model", "llama", **SMALL)
    flags = "--lr-decay-style constant --lr-warmup-iters 0 --weight-decay 0 --clip-grad 0"
    unbroken = job(f"{flags} --load model")
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    state = {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0),
    }
    for batches in unbroken.batches[:3]:
        tokens, labels = (torch.tensor(each).flatten(0, 1) for each in zip(*batches, strict=True))
        logits = model(tokens).logits.flatten(0, 1)
        torch.nn.functional.cross_entropy(logits, labels.flatten()).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    with dcp_hf.Checkpointer("run", source="model") as checkpoints:
        checkpoints.save(3, state)
    assert_close(job(f"{flags} --load run --save run {TP}", 2).losses, unbroken.losses[3:], 1e-4)


def an_iteration_to_run_again(root):
    models.save(root / "model", "llama", **SMALL)
    flags = "--load model --save run --error-injection-type persistent_error"
    suspicious = job(f"{flags} --error-injection-rate 7", may_fail=True)
    assert "Saving a checkpoint and exiting" in suspicious.output, suspicious.output[-3000:]
    again = job(f"{flags} --error-injection-rate 7", may_fail=True)
    assert "Will rerun step" in again.output
    # Megatron has the host of the first attempt from the step.
    assert "same GPU" in again.output, again.output[-3000:]


def refusals(root):
    models.save(root / "model", "llama", **SMALL)
    zoo.save(root / "gemma", "gemma2")
    Path("config-only").mkdir()
    shutil.copy("model/config.json", "config-only")
    for flags, named in {
        "--load model --rotary-base 500": "--rotary-base 500, where config.json gives",
        "--load model --qk-layernorm": "--qk-layernorm, where config.json gives",
        "--load model --window-size 2,0": "window_size is a sliding_window of 3 tokens",
        "--load gemma": "cannot express this gemma2 model",
        "--load config-only --save run": "holds no .safetensors file",
        f"{SCRATCH} --load {root}/mistyped --save run": "does not exist",
        "--load model --save run --non-persistent-save-interval 1": "--non-persistent-save",
    }.items():
        assert named in (message := refusal(flags)), message
    assert not steps_in(root / "run")
    assert len(job("--hf-source config-only --save run --exit-interval 1").losses) == 1


CHECKS = [
    *(killed_and_resumed, resumed_at_other_layouts, flags_of_each_family, from_scratch),
    *(choices_of_a_start, from_megatrons_own_format, from_another_trainer),
    *(master_weights_of_a_source, an_iteration_to_run_again, refusals),
]

if __name__ == "__main__":
    sys.exit(pretrain_jobs.main(CHECKS, "dcp_hf.integrations.megatron_lm.hooks"))
