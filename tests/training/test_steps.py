"""Whatever happens to a run's folder, a resume takes one complete step or names the damage."""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import dcp_hf
from harness import worlds
from tests.support import adapters, mounts
from tests.support.saving import INDEX, files_of, pretrained, save
from tests.support.training import build, shard


def state_at(number, model=None):
    """Returns a state in which every tensor, moment and value shows the number."""
    model = torch.nn.Linear(3, 2) if model is None else model
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.Adam(trained)
    with torch.no_grad():
        for parameter in trained:
            moments = {
                name: torch.full_like(parameter, number) for name in ("exp_avg", "exp_avg_sq")
            }
            optimizer.state[parameter] = moments | {"step": torch.tensor(float(number))}
            parameter.fill_(number)
    return {"model": model, "optimizer": optimizer, "number": number}


def number_of(state):
    """Returns the number that all parts of a state show, and fails if they are a mix."""
    held = state["optimizer"].state
    tensors = [*held, *(each for inner in held.values() for each in inner.values())]
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors)
    assert {v for tensor in local for v in tensor.flatten().tolist()} == {state["number"]}
    return state["number"]


def saved_steps(folder, steps, model=None, **options):
    with dcp_hf.Checkpointer(folder, **options) as checkpoints:
        checkpoints.load(state_at(0, model))
        for step in steps:
            checkpoints.save(step, state_at(step, model))
    return folder


def resumed(folder, step=None, model=None, **options):
    """Returns the step that a new process resumes from, and the number that its state shows."""
    with dcp_hf.Checkpointer(folder, **options) as checkpoints:
        step = checkpoints.load(state := state_at(0, model), step)
    return step, number_of(state) if step else None


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_latest_step_is_found_by_number_and_any_other_can_be_picked(tmp_path):
    run = saved_steps(tmp_path / "a run", [2, 9, 10])

    assert (resumed(run), resumed(run, 2)) == ((10, 10), (2, 2))
    assert resumed(tmp_path / "absent") == (0, None)
    assert dcp_hf.Checkpointer(run).steps() == [2, 9, 10]
    with pytest.raises(dcp_hf.Error, match=r"(?s)step-3 cannot be loaded.*before it is step-2"):
        resumed(run, 3)


def test_keep_removes_only_older_steps_that_it_wrote(saved, tmp_path):
    elsewhere = saved_steps(tmp_path / "elsewhere", [3])
    run = saved_steps(tmp_path / "run", [1, 2, 4, 6])
    (run / "step-3").symlink_to(elsewhere / "step-3")
    shutil.copytree(saved("llama").path, run / "step-5")
    (run / "step-4" / INDEX).unlink()
    (run / "step-6" / "results.txt").write_text("goes with its step")
    (run / "step-007").mkdir()

    saved_steps(run, [7, 8, 9], keep=2, source=run / "step-1")

    assert names(run) == [f"step-{n}" for n in ("007", 1, 3, 4, 5, 8, 9)]
    assert resumed(elsewhere) == (3, 3)


def test_a_run_without_a_source_keeps_the_tokenizer_of_the_step_that_it_prunes(saved, tmp_path):
    source = shutil.copytree(saved("llama").path, tmp_path / "source")
    (source / "tokenizer_config.json").write_text('{"model_max_length": 7}')
    run = saved_steps(tmp_path / "run", [1], build(source), source=source)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*training_state")
        saved_steps(run, [2, 3, 4], build(source), keep=1)

    assert names(run) == ["step-4"]
    assert json.loads((run / "step-4/tokenizer_config.json").read_text()) == {"model_max_length": 7}
    assert pretrained(run / "step-4").lm_head.weight.unique().tolist() == [4]


def test_a_run_goes_on_after_its_source_is_gone(saved, tmp_path):
    source = shutil.copytree(saved("llama").path, tmp_path / "source")
    model = build(source)
    run = saved_steps(tmp_path / "run", [1], model, source=source)
    shutil.rmtree(source)

    with pytest.warns(UserWarning, match="from the resumed step"):
        saved_steps(run, [2], model, source=source)

    assert pretrained(run / "step-2").lm_head.weight.unique().tolist() == [2]


def test_a_step_or_a_model_in_the_place_of_the_run_is_no_fresh_start(saved, tmp_path):
    with pytest.raises(dcp_hf.Error, match="is a step, and not a run"):
        resumed(saved_steps(tmp_path, [1]) / "step-1")
    with pytest.raises(dcp_hf.Error, match="make it the source"):
        resumed(saved("llama").path)


def test_a_refused_save_is_refused_again(tmp_path):
    with dcp_hf.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state_at(1))
        checkpoints.wait()
        saved_steps(tmp_path, [2])
        for _ in range(2):
            with pytest.raises(dcp_hf.Error, match="already holds"):
                checkpoints.save(2, state_at(7))
                checkpoints.wait()

    assert resumed(tmp_path) == (2, 2)


def test_the_step_from_which_tensors_are_carried_is_not_pruned(saved, tmp_path):
    source = saved("llama").path
    run = saved_steps(tmp_path, [1], build(source), source=source)

    def headless():
        model = build(source)
        del model.lm_head
        return model

    saved_steps(run, [2, 3], headless(), keep=1, carry="lm_head.*")

    assert names(run) == ["step-1", "step-3"]
    assert pretrained(run / "step-3").lm_head.weight.unique().tolist() == [1]


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_run_that_forgets_to_load_costs_no_step(tmp_path, step):
    before = files_of(saved_steps(tmp_path, [2, 3]))

    with (
        dcp_hf.Checkpointer(tmp_path, keep=1) as checkpoints,
        pytest.raises(dcp_hf.Error, match="step-3"),
    ):
        checkpoints.save(step, state_at(9))

    assert files_of(tmp_path) == before


def test_a_run_that_goes_back_resumes_from_its_own_steps(tmp_path):
    run = saved_steps(tmp_path, [2, 4, 6])
    with dcp_hf.Checkpointer(run) as checkpoints:
        checkpoints.load(state_at(0), step=2)
        checkpoints.save(3, state_at(13))
    assert (resumed(run), resumed(run, 6)) == ((3, 13), (6, 6))

    saved_steps(run, [4], keep=1)

    assert (names(run), resumed(run)) == (["step-4", "step-6"], (4, 4))
    assert [name for name in names(run / "step-4") if "state" in name] == ["training_state-2"]


def test_a_source_among_the_steps_is_neither_resumed_from_nor_replaced(saved, tmp_path):
    source = shutil.copytree(saved("llama").path, tmp_path / "step-0")
    state = state_at(0, build(source))
    with dcp_hf.Checkpointer(tmp_path, source=source) as checkpoints:
        assert checkpoints.load(state) == 0
        with pytest.raises(dcp_hf.Error, match="step-0 is the run's source"):
            checkpoints.save(0, state)

    assert files_of(source) == files_of(saved("llama").path)
    with pytest.raises(dcp_hf.Error, match="make it the source"):
        resumed(tmp_path, model=build(source))


def _flip(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


def test_any_damaged_file_of_the_latest_step_is_named_with_the_step_before(tmp_path):
    run = saved_steps(tmp_path, [1, 2, 3])
    shutil.rmtree(run / "step-2")
    files = [path for path in (run / "step-3").rglob("*") if path.is_file()]
    damages = {
        "removed": os.unlink,
        "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
        "flipped": _flip,
    }
    assert len(files) > 10
    for path, (label, damage) in itertools.product(files, damages.items()):
        content = path.read_bytes()
        damage(path)
        try:
            # Some damage costs nothing, such as the loss of an index beside a single file.
            assert resumed(run) == (3, 3), (path, label)
            assert path.suffix != ".safetensors" and path.name != "manifest.json", (path, label)
        except dcp_hf.Error as error:
            assert "step-3 cannot be loaded" in str(error) and "step=1" in str(error)
        path.write_bytes(content)


def test_weights_that_another_save_has_replaced_do_not_get_the_old_optimizer(tmp_path):
    run = saved_steps(tmp_path, [1])
    save(torch.nn.Linear(3, 2).state_dict(), run / "step-1", overwrite=True)

    with pytest.raises(dcp_hf.Error, match=r"(?s)have been replaced.*no complete step before"):
        resumed(run)


def test_a_manifest_that_an_editor_has_saved_still_opens_and_a_later_one_is_refused(tmp_path):
    path = saved_steps(tmp_path, [1]) / "step-1/training_state/manifest.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest, indent=4), "utf-8-sig", newline="\r\n")
    assert resumed(tmp_path) == (1, 1)

    path.write_text(json.dumps(manifest | {"version": 2}))
    with pytest.raises(dcp_hf.Error, match="upgrade"):
        resumed(tmp_path)


@pytest.mark.parametrize("call", ["save", "load", "wait", "close"])
def test_a_failed_save_raises_at_the_next_call_and_costs_no_step(tmp_path, call):
    checkpoints = dcp_hf.Checkpointer(saved_steps(tmp_path, [1]), keep=1)
    arguments = {"save": (3, state_at(3)), "load": (state_at(0),)}.get(call, ())
    full = mock.Mock(side_effect=OSError(28, "No space left on device"))
    with mock.patch.multiple(os, pwrite=full, pwritev=full):
        checkpoints.save(2, state_at(2))
        with pytest.raises(dcp_hf.Error, match="No space left"):
            getattr(checkpoints, call)(*arguments)

    assert resumed(tmp_path) == (1, 1)
    with checkpoints:
        checkpoints.save(4, state_at(4))
    assert names(tmp_path) == ["step-4"]


def _one_rank_fails(folder):
    messages = []
    with dcp_hf.Checkpointer(folder) as checkpoints:
        for step, extra in ((1, object() if dist.get_rank() else 0), (1 + dist.get_rank(), 0)):
            with pytest.raises(dcp_hf.Error) as caught:
                checkpoints.save(step, state_at(1) | {"extra": extra})
                checkpoints.wait()
            messages.append(str(caught.value))
        checkpoints.save(3, state_at(3))
    return messages


def test_a_mistake_on_one_rank_raises_on_all(tmp_path):
    for unstorable, disagreeing in worlds.run(2, _one_rank_fails, tmp_path):
        assert "extra is a object" in unstorable and "rank 1: 2" in disagreeing

    assert names(tmp_path) == ["step-3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mount", "adapter"), [(contextlib.nullcontext, False), (mounts.sequential_only, True)]
)
def test_a_run_that_dies_before_any_change_to_its_folder_resumes(saved, tmp_path, mount, adapter):
    """The run adds step 2, prunes step 1, and then replaces step 2."""
    options, model = {"keep": 1}, None
    if adapter:
        options["source"] = saved("llama", num_hidden_layers=1).path
        model = adapters.wrap(build(options["source"]), default={"target_modules": ["q_proj"]})
    run, copies, lock = saved_steps(tmp_path / "run", [1], model, **options), [], threading.Lock()

    def outline(files):
        """Leaves out the inside of the moments' folders, which are saves of their own."""
        return {
            name: content
            for name, content in files.items()
            if "/exp_avg/" not in name and "/exp_avg_sq/" not in name and "/master/" not in name
        }

    def copy():
        with lock, contextlib.suppress(FileNotFoundError):
            if not copies or outline(run_files := files_of(run)) != outline(copies[-1]):
                copies.append(run_files if copies else files_of(run))

    with (
        mount(),
        mounts.before_each_change(copy),
        dcp_hf.Checkpointer(run, **options) as checkpoints,
    ):
        for number in (2, 3):
            checkpoints.save(2, state_at(number, model))

    seen = []
    for at, files in enumerate([*copies, files_of(run)]):
        for name, content in sorted(files.items()):
            (path := tmp_path / str(at) / name).parent.mkdir(parents=True, exist_ok=True)
            path.mkdir() if content is None else path.write_bytes(content)
        seen.append(resumed(tmp_path / str(at), model=model, **options))
        if at % 7 == 0:
            saved_steps(tmp_path / str(at), [2, 5], model, **options)
            assert names(tmp_path / str(at)) == ["step-5"]
    assert len(seen) > 50
    assert [step for step, _ in itertools.groupby(seen)] == [(1, 1), (2, 2), (2, 3)]


def _until_killed(folder, source, seed, options):
    """Resumes, and then saves step after step until a timer kills this rank or the other."""
    warnings.simplefilter("ignore")
    model = shard(build(source), "fsdp")
    with dcp_hf.Checkpointer(folder, source=source, keep=1, **options) as checkpoints:
        step = checkpoints.load(state := state_at(0, model))
        assert not step or number_of(state) == step
        if seed is None:
            return step
        started, generator = time.perf_counter(), random.Random(seed)
        checkpoints.save(step + 1, state_at(step + 1, model))
        checkpoints.wait()
        delay = torch.tensor((time.perf_counter() - started) * generator.uniform(0, 1.5))
        dist.broadcast(delay, 0)
        # One rank may outlive the other for a moment, as until a launcher notices.
        delay += 0.3 * (generator.randrange(3) == dist.get_rank())
        threading.Timer(delay.item(), os.kill, (os.getpid(), signal.SIGKILL)).start()
        for number in itertools.count(step + 2):
            checkpoints.save(number, state_at(number, model))
    return None


@pytest.mark.parametrize("store", ["disk", *["minio"] * ("DCP_HF_KILLS" in os.environ)])
def test_ranks_that_are_killed_at_random_resume_from_a_complete_step(
    saved, tmp_path, request, store
):
    """`DCP_HF_KILLS=100` kills the run that many times, on a disk and on MinIO."""
    kills, source = int(os.environ.get("DCP_HF_KILLS", 2)), saved("llama", num_hidden_layers=1).path
    place = None if store == "disk" else request.getfixturevalue(store).fresh()
    folder, options = (place.url, {"storage_options": place.options}) if place else (tmp_path, {})
    for seed in range(kills):
        with pytest.raises(RuntimeError, match=rf"exit codes \[.*-{signal.SIGKILL:d}") as caught:
            worlds.run(2, _until_killed, folder, source, seed, options)
        assert "AssertionError" not in str(caught.value) and "cannot be loaded" not in str(
            caught.value
        )

    (step,) = set(worlds.run(2, _until_killed, folder, source, None, options))

    assert step >= kills
    if place:
        place.download(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"step-{step}")
    assert model.lm_head.weight.unique().tolist() == [step]
    assert len(names(tmp_path)) <= 3


@pytest.mark.parametrize("place", ["minio", "gcs", "azure"], indirect=True)
def test_a_run_in_a_bucket_is_saved_pruned_and_resumed(place):
    options = {"storage_options": place.options}
    saved_steps(place.url, [1, 2], **options)
    saved_steps(place.url, [2, 3], keep=1, source=f"{place.url}/step-1", **options)

    assert resumed(place.url, **options) == (3, 3)
    assert {name.partition("/")[0] for name in place.objects()} == {"step-1", "step-3"}
    place.delete(f"step-3/{INDEX}")
    with pytest.raises(dcp_hf.Error, match=r"(?s)step-3 cannot be loaded.*step=1"):
        resumed(place.url, **options)


def test_a_mount_that_cannot_delete_keeps_every_step_and_says_so(tmp_path):
    with mounts.mountpoint(tmp_path, allow_delete=False), pytest.warns(UserWarning) as caught:
        saved_steps(tmp_path, [1, 2], keep=1)

    assert any("older steps cannot be removed" in str(each.message) for each in caught)
    assert (resumed(tmp_path), resumed(tmp_path, 1)) == ((2, 2), (1, 1))


@pytest.mark.parametrize(
    ("options", "step", "state", "message"),
    [
        ({"keep": 0}, 1, None, "keep must be"),
        ({"dtype": "int3"}, 1, None, "dtype must be"),
        ({}, -1, None, "step must be"),
        ({}, 1.5, None, "step must be"),
        ({}, 1, {"net": torch.nn.Linear(1, 1)}, 'under "model"'),
        ({}, 1, {"model": torch.nn.Linear(1, 1).state_dict()}, "the model itself"),
    ],
)
def test_wrong_arguments_are_refused(tmp_path, options, step, state, message):
    with pytest.raises(dcp_hf.Error, match=message):
        dcp_hf.Checkpointer(tmp_path, **options).save(step, state or state_at(1))
