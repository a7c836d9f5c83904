"""The tile encoder gives the same bits however a weight is cut into tiles."""

import pytest
import torch

from dcp_hf.catalog import Listed, TensorInfo
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.encoding import encode_weight
from tests.support import fp8


@pytest.mark.parametrize("limit", [1, 2000, 1 << 20])
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float8_e8m0fnu])
def test_a_stack_with_short_last_blocks_is_encoded_matrix_by_matrix(limit, scale_dtype):
    values, block = fp8.uneven(3, 70, 50), (16, 32)
    tensors = {
        "experts": TensorInfo((3, 70, 50), fp8.E4M3),
        "experts_scale_inv": TensorInfo((3, 5, 2), scale_dtype),
    }
    catalog = DequantizedCatalog(Listed(tensors, {"quantization_config": fp8.settings(block)}))
    original = values.clone()

    encoded = dict(encode_weight(catalog.quantized("experts"), values, limit))

    pairs = [fp8.quantize(m, block, exponents=scale_dtype != torch.float32) for m in original]
    qdata, scales = (torch.stack(parts) for parts in zip(*pairs, strict=True))
    assert list(encoded) == list(tensors)
    assert fp8.same_bits(encoded["experts"], qdata)
    assert fp8.same_bits(encoded["experts_scale_inv"], scales.to(scale_dtype))
    assert torch.equal(values, original)
