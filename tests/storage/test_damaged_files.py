"""A seeded sample of what `scripts/fuzz` does at length: only our own errors may come out."""

import random

import pytest

import dcp_hf
from fuzz import seeds, targets
from tests.support.loading import rewrite


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    seeds.own_seeds(folder := tmp_path_factory.mktemp("seeds"))
    return folder


@pytest.mark.representative("index")
@pytest.mark.parametrize("target", targets.TARGETS)
def test_damage_is_refused_or_borne_and_the_sound_files_stay(target, sound, tmp_path):
    before = {file: file.read_bytes() for file in sound.rglob("*") if file.is_file()}
    draw = random.Random(target)
    for _ in range(50):
        targets.run(target, draw.randbytes(draw.randint(6, 16)), sound, tmp_path / "scratch")
    assert {file: file.read_bytes() for file in before} == before


def test_head_counts_that_do_not_divide_a_fused_tensor_are_named(specimen, tmp_path):
    source = rewrite(specimen("qwen3_next").path, tmp_path / "in", linear_num_key_heads=48)
    with pytest.raises(dcp_hf.Error, match=r"do not divide .*in_proj_qkvz"):
        dcp_hf.convert(source, tmp_path / "out", to="megatron")
