"""`Bridge` under ms-swift's own trainer, on two CPU ranks. `ms_swift.py` runs these checks.

The trainer's own methods build, load, wrap, merge and save the model, with the example as a plugin.
Its training loop is not run: random changes to the trainable weights stand in for it. transformers
and PEFT then have to give the model's logits from what was saved.
"""

import inspect
import sys
import tempfile
import traceback
import zlib
from pathlib import Path
from types import SimpleNamespace

from megatron_trainers import (
    DENSE,
    FAMILIES,
    MOE,
    SIZES,
    TOLERANCE,
    WITHOUT_KERNELS,
    launched,
    logits_of,
    weights_of,
)

# isort: split
import peft
import tokenizers
import torch
import transformers

from dcp_hf.integrations.mcore_bridge import Bridge
from harness import worlds
from tests.support import models, zoo

PLUGIN = Path(__file__).parent.parent / "examples" / "ms_swift_plugin.py"
LORA = {"tuner_type": "lora", "merge_lora": True, "lora_rank": 4, "lora_dropout": 0.0}
YARN = {
    "rope_scaling": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32},
    "max_model_len": 64,
}
CLASSIFIER = {"task_type": "seq_cls", "num_labels": 3}
EMBEDDER = {"task_type": "embedding"}
RUNS = [
    ("llama", DENSE[0], {}),
    ("qwen2", DENSE[1], {}),
    ("qwen3_moe", MOE[1], {"save_missing_weights": True}),
    ("deepseek_v3", DENSE[1], {}),
    ("glm4_moe", MOE[0], {}),
    ("gpt_oss", MOE[1], {}),
    ("qwen3", DENSE[0], YARN),
    ("qwen3", DENSE[1], CLASSIFIER),
    ("qwen3", DENSE[0], EMBEDDER),
    ("llama", DENSE[0], LORA | {"modules_to_save": ["output_layer"]}),
    ("qwen3_moe", MOE[1], LORA),
]


def trainer_of(source, out, sizes, options):
    """Returns ms-swift's trainer, which has built and loaded its model but has no optimizer."""
    from swift.megatron import MegatronArguments
    from swift.megatron.trainers import MegatronTrainer
    from swift.model import get_model_processor
    from swift.utils import import_external_file

    import_external_file(str(PLUGIN))
    model_type = transformers.AutoConfig.from_pretrained(source).model_type
    of_model = {key: value for key, value in options.items() if key in YARN | CLASSIFIER}
    _, processor = get_model_processor(
        str(source), model_type=model_type, load_model=False, torch_dtype=torch.float32, **of_model
    )
    trainer = object.__new__(MegatronTrainer)
    trainer.template = SimpleNamespace(config=processor.model_info.config, processor=processor)
    trainer.args = MegatronArguments(
        model=str(source),
        model_type=model_type,
        **dict(zip(SIZES, sizes, strict=True)),
        **{key: value for key, value in options.items() if key not in YARN},
        output_dir=str(out),
        torch_dtype=torch.float32,
        ddp_backend="gloo",
        attention_backend="unfused",
        padding_free=False,
        recompute_granularity="none",
        megatron_extra_kwargs=WITHOUT_KERNELS | {"variable_seq_lengths": False},
        no_save_rng=True,
        no_save_optim=True,
        overlap_param_gather=False,
        fp16=False,
        bf16=False,
    )
    trainer.prepare_model()
    assert type(trainer.bridge) is Bridge
    return trainer


def change_weights(trainer):
    """Scales each trainable weight and moves it, alike on all ranks, so that replicas agree."""
    for name, weight in trainer.unwrapped_models[0].named_parameters():
        if weight.requires_grad:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            noise = 0.05 * torch.randn(weight.shape, generator=generator)
            if "word_embeddings" in name or "output_layer" in name:
                weight.data *= 1.1
            else:
                weight.data = noise if "lora_" in name else weight.data + noise


def run(source, out, sizes, options):
    """Returns the logits after the load and after the change, and the exported tensors."""
    from harness import cpu_swift

    trainer = trainer_of(source, out, sizes, options)
    chunks = trainer.unwrapped_models
    loaded = logits_of(chunks)
    change_weights(trainer)
    changed = logits_of(chunks)
    trainer.optimizer = trainer.opt_param_scheduler = None
    trainer.state = cpu_swift.TrainerState(iteration=1)
    out.mkdir(exist_ok=True)
    (out / "args.json").write_text("{}")
    trainer.save_checkpoint()

    # These are the calls by which its RL trainers feed vLLM.
    trainer.merge_lora_adapters()
    exported = trainer.bridge.export_weights(
        chunks, target_device="cpu", skip_unsupported_export=True
    )
    exported = dict(exported)
    # A run that resumes from Megatron's own files has a bridge that has loaded nothing.
    torch.testing.assert_close(dict(Bridge().export_weights(chunks)), exported, rtol=0, atol=0)
    trainer.unmerge_lora_adapters()
    if "tuner_type" in options:
        again = trainer_of(source, out, sizes, options)
        again.args.adapters = [str(out / "checkpoint-1")]
        again.prepare_model()
        torch.testing.assert_close(logits_of(again.unwrapped_models), changed)
    return loaded, changed, exported


def check(family, sizes, options, root):
    maker = models if family in models.SETTINGS else zoo
    saved = maker.save(root / "source", family, **FAMILIES[family])
    words = {str(number): number for number in range(90)}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0")),
        eos_token="2",
    ).save_pretrained(saved.path)
    loaded, changed, exported = worlds.run(
        2, launched, run, saved.path, root / "run", sizes, options
    )[-1]

    def gap(logits, expected):
        return (logits[..., : models.VOCAB] - expected).abs().max()

    load, whole = transformers.AutoModelForCausalLM.from_pretrained, root / "run" / "checkpoint-1"
    if options == CLASSIFIER:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(whole)
        assert gap(changed, model.score(model.model(models.TOKENS).last_hidden_state)) < TOLERANCE
        return
    if options == EMBEDDER:
        hidden = transformers.AutoModel.from_pretrained(whole)(models.TOKENS).last_hidden_state
        assert gap(changed, torch.nn.functional.normalize(hidden, dim=-1)) < TOLERANCE
        return
    assert (gap(loaded, saved.logits) < TOLERANCE) != (options == YARN)
    assert gap(changed, saved.logits) > 100 * TOLERANCE
    if "tuner_type" in options:
        adapted = peft.PeftModel.from_pretrained(load(saved.path), whole)
        assert gap(changed, zoo.logits_of(adapted)) < TOLERANCE
        whole = whole.with_name("checkpoint-1-merged")
    assert gap(changed, zoo.logits_of(load(whole))) < TOLERANCE
    assert len(transformers.AutoTokenizer.from_pretrained(whole)) >= len(words)
    torch.testing.assert_close(exported, weights_of(whole))


def check_signatures():
    """Checks that each method starts with the arguments and defaults of mcore-bridge's own."""
    from mcore_bridge import GPTBridge

    for name in ("load_weights", "save_weights", "export_weights"):
        theirs, ours = (
            [(p.name, p.default) for p in inspect.signature(getattr(cls, name)).parameters.values()]
            for cls in (GPTBridge, Bridge)
        )
        assert ours[: len(theirs)] == theirs, (name, theirs)


def count_failures(chosen):
    """Runs the checks of these families, or of all."""
    check_signatures()
    failures = 0
    for family, sizes, options in [run for run in RUNS if run[0] in chosen or not chosen]:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                check(family, sizes, options, Path(scratch))
            print("ok     Bridge", family, sizes, options, flush=True)
        except Exception:
            print("FAILED Bridge", family, sizes, options, traceback.format_exc(), flush=True)
            failures += 1
    return failures


if __name__ == "__main__":
    worlds.preload(["harness.cpu_swift"])
    sys.exit(bool(count_failures(sys.argv[1:])))
