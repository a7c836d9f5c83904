"""An unquantized checkpoint skips quantization's planning, but none of its refusals."""

import pytest
import torch

from dcp_hf.planners.load import local_plan as load_plan
from dcp_hf.planners.save import global_plan, local_plan
from dcp_hf.quant import decoded
from tests.support import fp8
from tests.support.loading import load, refusal
from tests.support.saving import assert_stores, refused, save

VALUES = {"a.weight": fp8.uneven(8, 4)}


@pytest.fixture
def folder(tmp_path):
    return fp8.write(tmp_path / "in", VALUES)


def test_a_plain_load_and_save_consult_no_scheme_and_plan_no_quantization(
    folder, tmp_path, monkeypatch
):
    monkeypatch.delattr(decoded, "scheme_of")
    monkeypatch.delattr(load_plan, "QuantizedLoad")
    monkeypatch.delattr(load_plan, "copy_quantized")
    monkeypatch.delattr(local_plan, "add_quantized")
    monkeypatch.delattr(global_plan, "plan_quantized_save")
    state = {"a.weight": torch.zeros(8, 4)}

    load(state, folder)
    save(state, tmp_path / "out", source=folder)

    assert_stores(tmp_path / "out", VALUES)


@pytest.mark.parametrize("dtype", [fp8.E4M3, torch.int8])
def test_values_are_not_cast_into_quantized_data_that_has_no_scales(folder, dtype):
    assert "would misread" in refusal({"a.weight": torch.zeros(8, 4).to(dtype)}, folder)


def test_fp8_data_without_scales_is_not_saved_in_place_of_values(folder, tmp_path):
    state = {"a.weight": VALUES["a.weight"].to(fp8.E4M3)}
    assert "only some of the data" in refused(state, tmp_path / "out", source=folder)
