"""A target's weights are held once, and a check that it has passed is not repeated."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from specdec import SpecdecError
from specdec.ops.native.linear import NativeLinear
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.support import passed_checks, user_cache
from specdec.target import load
from specdec.target.describe import inspect_target
from specdec.target.held_weights import move_to_own_memory
from tests.tiny import FAMILIES, open_target, random_prompts, run_python, save_target, stock_model

OUTLINED = ("llama", "mistral", "smollm3", "qwen2", "qwen3", "gemma2", "gemma3_text")


def save_in_half(family, folder, dtype=torch.bfloat16):
    # Gemma scales its embedding by the root of this size, which half precision must not round.
    stock_model(save_target(family, folder, hidden_size=48)).to(dtype).save_pretrained(folder)
    return folder


def change_weights(folder, change):
    weights = {name: change(name, weight) for name, weight in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def logits_of(target):
    attend = PackedAttention([Segment(12)], target.device)
    return target.logits(target(torch.tensor(random_prompts([12])), attend.positions, attend).final)


@pytest.fixture
def loads(monkeypatch):
    """The dtype of each load by transformers."""
    dtypes, stock = [], load.load_hf_model
    monkeypatch.setattr(load, "load_hf_model", lambda *given: dtypes.append(given[1]) or stock(*given))
    return dtypes


@pytest.mark.usefixtures("remembered_checks")
@pytest.mark.parametrize(
    ("family", "dtype"), [*((family, torch.bfloat16) for family in FAMILIES), ("qwen2", torch.float16)], ids=str
)
def test_float32_keeps_half_precision_weights_narrow_and_gives_the_stock_logits_twice(tmp_path, loads, family, dtype):
    folder = save_in_half(family, tmp_path / "target", dtype)
    first, second = open_target(folder), open_target(folder)
    assert loads == [dtype] * (1 if family in OUTLINED else 2)
    assert (first.reference is None, second.reference is None) == (False, True)
    stock = type(stock_model(folder)).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        expected = stock(torch.tensor(random_prompts([12])), use_cache=False).logits
    torch.testing.assert_close(logits_of(first), expected, atol=2e-4, rtol=1e-4)
    assert torch.equal(logits_of(second), logits_of(first))
    layers = [module for module in second.body.modules() if isinstance(module, NativeLinear)]
    assert all(layer.stored.itemsize == 2 and layer.dtype == torch.float32 for layer in layers)


def test_a_checkpoint_with_one_float32_tensor_is_not_rounded(tmp_path, loads):
    change_weights(save_in_half("qwen2", tmp_path), lambda name, weight: weight.float() if "head" in name else weight)
    open_target(tmp_path)
    assert loads == [torch.float32]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_moved_weight_leaves_its_files_pages_while_the_rest_stays_mapped(tmp_path):
    def resident_kb():
        mappings = Path("/proc/self/smaps").read_text("utf-8").split(str(tmp_path))[1:]
        return sum(int(mapping.split("Rss:")[1].split()[0]) for mapping in mappings)

    saved = {"large": torch.randn(2**23), "small": torch.randn(9)}
    save_file(saved, tmp_path / "weights")
    mapped = load_file(tmp_path / "weights")
    mapped["large"].sum()
    assert resident_kb() > 32_000
    move_to_own_memory([mapped["large"]])
    assert resident_kb() < 8_000
    torch.testing.assert_close(mapped, saved, atol=0, rtol=0)


def edit_one_weight(folder, _):
    # The folder's digest samples the file, and so may miss this.
    change_weights(folder, lambda name, weight: weight + 1 if name == "model.norm.weight" else weight)


def edit_config(folder, _):
    path = folder / "config.json"
    before = path.stat()
    path.write_text(path.read_text().replace("1e-06", "1e-05"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "weights": edit_one_weight,
    "config": edit_config,
    "our code": lambda _, patch: patch.setattr(passed_checks, "source_digest", lambda: "other"),
    "a library": lambda _, patch: patch.setattr(passed_checks, "package_version", lambda name: "0"),
    "the hardware": lambda _, patch: patch.setattr(passed_checks, "hardware_name", lambda device: "other"),
    "the kernels": lambda _, patch: patch.setenv("SPECDEC_CPU_KERNELS", "off"),
    "the dtype": lambda *_: {"dtype": "bfloat16"},
    "the mode": lambda *_: {"mode": "eager"},
}


@pytest.mark.usefixtures("remembered_checks")
@pytest.mark.parametrize("change", CHANGES)
def test_the_check_runs_again_after_a_change_of(tmp_path, monkeypatch, change):
    folder = save_target("qwen2", tmp_path / "target")
    assert [open_target(folder).reference is None for _ in range(2)] == [False, True]
    options = CHANGES[change](folder, monkeypatch) or {}
    assert open_target(folder, **options).reference is not None


@pytest.mark.usefixtures("remembered_checks")
def test_a_pass_outlasts_the_variables_that_the_compiler_sets(target_folder, monkeypatch):
    open_target(target_folder())
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUBLAS_WORKSPACE_CONFIG"):
        monkeypatch.setenv(name, "other")
    assert open_target(target_folder()).reference is None


@pytest.mark.usefixtures("remembered_checks")
def test_a_failed_check_is_not_remembered_and_the_command_always_checks(target_folder, monkeypatch, cli):
    with monkeypatch.context() as patch:
        patch.setattr("specdec.target.check.relative_error", lambda *_: 1.0)
        for _ in range(2):
            with pytest.raises(SpecdecError, match="our logits differ"):
                open_target(target_folder())
    open_target(target_folder())
    monkeypatch.setattr("specdec.target.check.relative_error", lambda *_: 1.0)
    assert cli("check", "--target", target_folder(), "--dtype=float32", "--device=cpu")[0] == 2


def test_a_damaged_or_wrong_outline_is_replaced(target_folder, remembered_checks, loads, caplog):
    expected = logits_of(open_target(target_folder()))
    (path,) = remembered_checks.glob("*.safetensors")
    whole = path.read_bytes()
    for damaged in (b"", whole[:200], whole[:-1] + b"?"):
        path.write_bytes(damaged)
        assert torch.equal(logits_of(open_target(target_folder())), expected)
    outline, sample = load.Outline.read(path)
    outline.modules["model.layers.0.self_attn"][1]["scaling"] = 3.0
    outline.save(path, sample)
    assert open_target(target_folder()).reference is not None
    assert "checked again" in caplog.text
    assert torch.equal(logits_of(open_target(target_folder())), expected)
    assert len(loads) == 5


def test_a_cache_that_cannot_be_written_only_repeats_the_check(target_folder, remembered_checks):
    remembered_checks.touch()
    assert all(open_target(target_folder()).reference for _ in range(2))


@pytest.mark.usefixtures("remembered_checks")
def test_constant_logits_are_refused_even_after_a_passed_check(target_folder, monkeypatch):
    open_target(target_folder("phi3"))
    stock = load.load_hf_model

    def without_weights(*given):
        model = stock(*given)
        for parameter in model.parameters():
            parameter.data = torch.zeros_like(parameter)
        return model

    monkeypatch.setattr(load, "load_hf_model", without_weights)
    for family in ("phi3", "llama"):
        with pytest.raises(SpecdecError, match="every token the same logit"):
            open_target(target_folder(family))


def test_a_target_says_why_it_is_slower_than_in_an_engine(target_folder):
    fused = open_target(target_folder())
    assert fused.slower_than_engines == ()
    assert open_target(target_folder("phi3")).slower_than_engines == ("it runs transformers' layers, unfused",)
    fused.info = inspect_target(target_folder())
    fused.info.whole_config.quantization_config = {"quant_method": "fp8"}
    assert fused.slower_than_engines == ("its fp8 weights were converted to float32",)


@pytest.mark.slow
@pytest.mark.usefixtures("remembered_checks")
def test_a_second_start_imports_neither_transformers_models_nor_the_compiler(trained, cli, monkeypatch):
    monkeypatch.setattr(passed_checks, "cache_path", user_cache.cache_path)  # The one that the new process has.
    command = ["generate", "Hi", f"--drafter={trained / 'head'}", "--device=cpu", "--max-new-tokens=5"]
    status, text, _ = cli(*command)
    script = f"import json, sys; from specdec.cli import main; main({command}); print(json.dumps(list(sys.modules)))"
    output = run_python("-c", script).stdout
    assert (status, output[: len(text)]) == (0, text)
    assert not {"transformers.modeling_utils", "torch._dynamo"} & set(json.loads(output[len(text) :]))
