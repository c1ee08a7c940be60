from functools import cache

import pytest
import torch
from torch import nn

from specdec import SpecdecError
from specdec.ops import cpu_linear
from specdec.ops.cpu_linear import PackedLinear, can_pack, pack_linears
from specdec.ops.fused_layer import FusedNorm
from specdec.support.hardware import pick_device, pick_dtype

needs_packing = pytest.mark.skipif(not can_pack(torch.ones(1)), reason="this CPU has no packed kernels")


@needs_packing
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (3, 43), (7,)])
@torch.no_grad()
def test_a_packed_layer_equals_the_plain_one(bias, shape):
    layer, x = nn.Linear(24, 50, bias=bias), torch.randn(*shape, 48)[..., :24]
    packed = PackedLinear(layer.weight, layer.bias)
    torch.testing.assert_close((packed(x), packed.weight), (layer(x), layer.weight))


@needs_packing
def test_prompts_of_every_length_make_onednn_build_few_kernels(monkeypatch):
    layer, seen = PackedLinear(torch.randn(8, 8), None), set()
    monkeypatch.setattr(layer, "_product", lambda x: seen.add(len(x)) or x)
    for rows in range(1, 4096):
        assert len(layer(torch.ones(rows, 8))) == rows
    assert len(seen) < 70


@pytest.mark.parametrize(
    ("flags", "expected"),
    [({"avx2": True}, torch.float32), ({"avx512_bf16": True}, torch.bfloat16), ({"amx_bf16": True}, torch.bfloat16)],
)
def test_auto_is_bfloat16_only_where_the_cpu_has_it(monkeypatch, flags, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert pick_dtype("auto", torch.device("cpu")) == expected


def test_an_absent_device_is_an_error_not_a_fallback():
    with pytest.raises(SpecdecError, match="no device 'cuda:99'"):
        pick_device("cuda:99")


@needs_packing
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_only_weights_that_float16_holds_are_halved_and_they_compute_in_float32(bias):
    torch.manual_seed(0)
    layer, x = nn.Linear(240, 50, bias=bias), torch.randn(3, 5, 480)[..., :240] * 1e6
    assert not PackedLinear(layer.weight, layer.bias).halved
    layer.bfloat16().float()
    packed = PackedLinear(layer.weight, layer.bias)
    assert packed.halved
    for scale in (1, 1e-6):
        torch.testing.assert_close(packed(x * scale), layer(x * scale), rtol=1e-5, atol=2 * scale)
    assert not any(PackedLinear(layer.weight * scale, None).halved for scale in (2**24, 2**-16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [0, 1e-3, 1, 1e4])
def test_the_short_norm_equals_torchs_and_leaves_its_input_alone(dtype, size):
    weight, x = torch.randn(96).to(dtype), (torch.randn(2, 3, 96) * size).to(dtype)
    expected = nn.functional.rms_norm(x, [96], weight, 1e-5), x.clone()
    torch.testing.assert_close((FusedNorm(weight, 1e-5, "cpu")(x), x), expected)


@needs_packing
@pytest.mark.parametrize("library", cpu_linear.PRIVATE_PRODUCTS)
@pytest.mark.parametrize("product", [lambda weight, x: torch.ops.mkldnn.renamed(x), lambda weight, x: x @ weight.T + 1])
@torch.no_grad()
def test_a_private_operator_that_is_gone_or_wrong_is_reported_and_left_out(monkeypatch, caplog, library, product):
    monkeypatch.setitem(cpu_linear.PRIVATE_PRODUCTS, library, product)
    monkeypatch.setattr(cpu_linear, "works", cache(cpu_linear.works.__wrapped__))
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).bfloat16().float(), torch.randn(2, 8)
    expected = model(x)
    pack_linears(model, "cpu")
    torch.testing.assert_close(model(x), expected)
    assert not getattr(model[0], "halved", False)
    assert caplog.text.count(f"no working {library} matrix products") == 1
