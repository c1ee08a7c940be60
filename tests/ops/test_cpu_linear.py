from functools import cache

import pytest
import torch
from torch import nn

from specdec import SpecdecError
from specdec.ops import cpu_linear
from specdec.ops.cpu_linear import KERNELS, PackedLinear, can_pack, pack_linears, tune_linears
from specdec.support.hardware import pick_device, pick_dtype
from specdec.target.fused_body import FusedNorm

needs_packing = pytest.mark.skipif(not can_pack(torch.ones(1)), reason="this CPU has no packed kernels")


@needs_packing
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (3, 40), (7,)])
@torch.no_grad()
def test_every_kernel_equals_the_plain_layer(kernel, bias, shape):
    layer, x = nn.Linear(24, 50, bias=bias), torch.randn(*shape, 48)[..., :24]
    torch.testing.assert_close(kernel(PackedLinear(layer.weight, layer.bias), x), layer(x))


@needs_packing
def test_tuning_keeps_the_fastest_kernel_for_that_shape_only(monkeypatch):
    now = [0.0]

    def costing(seconds):
        def kernel(layer, x):
            now[0] += seconds
            return seconds

        return kernel

    monkeypatch.setattr(cpu_linear, "KERNELS", (costing(3), costing(1), costing(2)))
    monkeypatch.setattr(cpu_linear.time, "perf_counter", lambda: now[0])
    model = nn.Sequential(nn.Linear(8, 8))
    pack_linears(model)
    tune_linears(model, 2)
    assert model(torch.ones(2, 8)) == 1
    assert model(torch.ones(3, 8)).shape == (3, 8)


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
    torch.testing.assert_close((FusedNorm(weight, 1e-5)(x), x), expected)


needs_bfloat16 = pytest.mark.skipif(not can_pack(torch.ones(1).bfloat16()), reason="this CPU has no native bfloat16")


@needs_bfloat16
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_a_widened_product_is_the_float32_one_rounded_once(bias):
    torch.manual_seed(0)
    layer, x = nn.Linear(24, 50, bias=bias).bfloat16(), torch.randn(2, 1, 48).bfloat16()[..., :24] * 1e6
    packed = PackedLinear(layer.weight, layer.bias)
    packed.use(cpu_linear._widened, 2)
    torch.testing.assert_close(packed(x), layer.float()(x.float()).bfloat16(), rtol=2**-7, atol=1)
    assert not any(PackedLinear(packed.weight * scale, None).widened_rows for scale in (2**24, 2**-16))


@needs_bfloat16
@pytest.mark.parametrize(("seconds", "kept"), [(0.5, True), (0.95, False)])
def test_the_widened_copy_is_kept_only_for_a_clear_gain(monkeypatch, seconds, kept):
    now = [0.0]
    monkeypatch.setattr(cpu_linear, "KERNELS", (lambda layer, x: now.append(now[-1] + 1),))
    monkeypatch.setattr(cpu_linear, "_widened", lambda layer, x: now.append(now[-1] + seconds * x.shape[1]))
    monkeypatch.setattr(cpu_linear, "MEASURED_BYTES", 1)
    monkeypatch.setattr(cpu_linear.time, "perf_counter", lambda: now[-1])
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).bfloat16()
    pack_linears(model)
    for rows in (4, 1, 2):
        tune_linears(model, rows)
    assert [layer.halves is not None for layer in model] == [kept, kept]
    assert [model[1].kernels[bucket] is cpu_linear._widened for bucket in range(3)] == [kept, False, False]


@needs_packing
@pytest.mark.parametrize("library", cpu_linear.PRIVATE_PRODUCTS)
@pytest.mark.parametrize("product", [lambda weight, x: torch.ops.mkldnn.renamed(x), lambda weight, x: x @ weight.T + 1])
@torch.no_grad()
def test_a_private_operator_that_is_gone_or_wrong_is_reported_and_left_out(monkeypatch, caplog, library, product):
    monkeypatch.setitem(cpu_linear.PRIVATE_PRODUCTS, library, product)
    monkeypatch.setattr(cpu_linear, "works", cache(cpu_linear.works.__wrapped__))
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).bfloat16().float(), torch.randn(2, 8)
    expected = model(x)
    pack_linears(model)
    torch.testing.assert_close(model(x), expected)
    assert not getattr(model[0], "halved", False)
    assert caplog.text.count(f"no working {library} matrix products") == 1
