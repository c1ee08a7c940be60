"""Our CPU kernels, in every build that this machine can run, against torch and against the stock models."""

import gc
from functools import cache

import pytest
import torch
import torch.nn.functional as F

import specdec
from specdec.drafters.load import drafter_for
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.heads.io import find_head
from specdec.ops.attention import Scoring
from specdec.ops.backends.interface import AttentionMetadata
from specdec.ops.backends.native import NativeAttention
from specdec.ops.fused_layer import FusedLayer, FusedNorm
from specdec.ops.kv_cache import BLOCK_SIZE
from specdec.ops.native import build
from specdec.ops.native.linear import NativeLinear
from specdec.ops.sampling import BatchSampling, Sampling, SamplingWork
from specdec.support.user_cache import VARIABLE as CACHE_VARIABLE
from tests.tiny import (
    open_target,
    random_head,
    random_prompts,
    save_target,
    stock_greedy,
    stock_model,
    training_prompts,
)

FLOAT, HALF = torch.float32, torch.bfloat16
TOGETHER = {"batch_size": 3, "stop_tokens": ()}
STORAGE = [(FLOAT, FLOAT), (FLOAT, HALF), (FLOAT, torch.float16), (HALF, HALF), (FLOAT, torch.int8), (HALF, torch.int8)]


@pytest.mark.parametrize(("dtype", "stored"), STORAGE)
@pytest.mark.parametrize(("outputs", "inputs"), [(96, 64), (50, 24), (1, 1), (33, 1601), (64, 1600)])
def test_a_product_is_the_exact_one_rounded_once(native_kernels, dtype, stored, outputs, inputs):
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs).to(dtype if stored == torch.int8 else stored).to(dtype)
    layer = NativeLinear(weight, torch.randn(outputs).to(dtype) if outputs % 2 else None)
    exact, bias = weight.double(), None if layer.bias is None else layer.bias.double()
    if stored == torch.int8:
        layer.round_to_int8()
        step = exact.abs().amax(1, keepdim=True) / 127
        assert ((layer.stored * step - exact).abs() <= 0.501 * step).all()
        exact = layer.stored * step
    assert layer.stored.dtype == stored or weight.numel() == 1
    for tokens in (0, 1, 2, 3, 5, 6, 7, 17, 20, 33, 131):
        x = torch.randn(tokens, 2 * inputs).to(dtype)[:, :inputs]
        expected = F.linear(x.double(), exact, bias)
        torch.testing.assert_close(layer(x).double(), expected, rtol=2**-8 * (dtype == HALF), atol=2e-4)


@pytest.mark.parametrize("stored", [FLOAT, HALF, torch.float16])
def test_a_tokens_product_does_not_depend_on_how_many_others_there_are(native_kernels, stored):
    layer, x = NativeLinear(torch.randn(70, 2112).to(stored).float(), None), torch.randn(40, 2112)
    alone = torch.stack([layer(token) for token in x])
    assert all(torch.equal(layer(x[:tokens]), alone[:tokens]) for tokens in (2, 6, 7, 16, 40))


def test_weights_that_get_huge_pages_keep_their_values():
    weight = torch.randn(1100, 1000).bfloat16()
    layer = NativeLinear(weight.float(), None)
    assert torch.equal(layer.stored, weight)


@pytest.mark.parametrize("dtype", [FLOAT, HALF])
def test_a_norm_equals_torchs(native_kernels, dtype):
    weight, x = torch.randn(75).to(dtype), torch.randn(2, 5, 75).to(dtype)
    torch.testing.assert_close(FusedNorm(weight, 1e-5, "native")(x), F.rms_norm(x, [75], weight, 1e-5))


@pytest.mark.parametrize("dtype", [FLOAT, HALF])
@pytest.mark.parametrize("size", [1, 7, 264, 5003])
def test_the_best_token_is_torchs_even_in_a_tie(native_kernels, dtype, size):
    logits = torch.randn(7, 3, size).mul(2).round().sub(20).to(dtype)
    logits[0, 0], logits[1, 0, -1], logits[2, 0] = -torch.inf, 0, torch.nan
    sampling = BatchSampling.of([Sampling()])._replace(work=SamplingWork.of([Sampling()], "native"))
    assert torch.equal(sampling.best(logits), logits.argmax(-1))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text"])
def test_rounds_run_no_layer_in_python_and_give_the_stock_tokens(native_kernels, target_folder, monkeypatch, family):
    target, prompts = open_target(target_folder(family)), random_prompts([30, 3, 70])
    stream = Engine(target, drafter_for(random_head(target), target)).stream(prompts, RequestParams(9, 3, **TOGETHER))
    answers = [next(stream).output for _ in prompts]
    monkeypatch.setattr(FusedLayer, "forward", None)
    list(stream)
    model = stock_model(target_folder(family))
    assert [answer.token_ids for answer in answers] == [stock_greedy(model, prompt, 9) for prompt in prompts]


@pytest.mark.parametrize("context", [0, 13, 32, 59])
def test_a_trees_node_attends_exactly_as_a_plain_step_does(native_kernels, context):
    torch.manual_seed(0)
    nodes, path = 20, [0, 3, 4, 9, 15, 19]
    q, (k, v) = torch.randn(1, 8, 1, 16), torch.randn(2, 3 * BLOCK_SIZE, 2, 16)

    def attend(slots, length, visible):
        metadata = AttentionMetadata(torch.arange(3)[None], torch.tensor([length]), visible[None, None], None, len(k))
        keys, values = (x[slots].view(3, BLOCK_SIZE, 2, 16).transpose(1, 2) for x in (k, v))
        return NativeAttention(metadata)(q, keys.mT.contiguous(), values.contiguous(), Scoring(0.3))

    slots = torch.arange(len(k))
    in_tree = attend(slots, context, torch.isin(torch.arange(nodes), torch.tensor(path)))
    slots[context : context + len(path)] = context + torch.tensor(path)
    assert torch.equal(in_tree, attend(slots, context + len(path) - 1, torch.tensor([True])))


@pytest.mark.parametrize("tree_nodes", [None, 15])
def test_in_bfloat16_neither_drafts_nor_neighbours_change_a_single_bit(
    native_kernels, trained, target_folder, tree_nodes
):
    target, prompts = open_target(target_folder(), dtype="bfloat16"), training_prompts(trained)[:3]
    drafter = drafter_for(find_head(trained / "head").load(target), target)
    alone = [
        Engine(target, keep_aux_layers=(2,)).generate([prompt], RequestParams(24, **TOGETHER))[0] for prompt in prompts
    ]
    params = RequestParams(24, 4, tree_nodes=tree_nodes, **TOGETHER)
    drafted = Engine(target, drafter, keep_aux_layers=(2,)).generate(prompts, params)
    assert all(torch.equal(one.states, other.states) for one, other in zip(alone, drafted, strict=True))
    assert any(each.accepted for answer in drafted for each in answer.rounds)


@pytest.mark.parametrize(("dtype", "rounded"), [("float32", False), ("bfloat16", True), ("auto", True)])
@pytest.mark.parametrize("drafter", ["{head}", "model:{target}"])
def test_a_drafter_has_8_bit_weights_unless_float32_is_named(trained, target_folder, drafter, dtype, rounded):
    name = drafter.format(head=trained / "head", target=target_folder())
    engine = specdec.load(target_folder(), name, dtype=dtype, device="cpu").engine
    for network, expected in ((engine.proposers[0].network, rounded), (engine.target, False)):
        layers = [each for each in network.modules() if isinstance(each, NativeLinear)]
        assert {each.stored.dtype == torch.int8 for each in layers} == {expected}
    answers = engine.generate(training_prompts(trained), RequestParams(8, 3, stop_tokens=()))
    rounds = [each.accepted for answer in answers for each in answer.rounds]
    assert sum(rounds) / len(rounds) > 1.5


def tensor_bytes():
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    return sum({t.data_ptr(): t.nbytes for t in tensors if t.layout == torch.strided and t.is_cpu}.values())


def test_a_target_and_its_head_hold_one_copy_of_their_weights(tmp_path):
    folder = save_target("llama", tmp_path, hidden_size=256, intermediate_size=1024, num_hidden_layers=4)
    before = tensor_bytes()
    target = open_target(folder)
    Engine(target).generate([[5, 6]], RequestParams(3))
    assert tensor_bytes() - before < 1.1 * (folder / "model.safetensors").stat().st_size
    before, head = tensor_bytes(), random_head(target)
    size = sum(each.nbytes for each in head.parameters())
    drafter_for(head, target)
    assert tensor_bytes() - before < 1.1 * size


@pytest.fixture
def first_start(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(build, "_first_working", cache(build._first_working.__wrapped__))


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("CXX", "no-such-compiler", "they need a C++ compiler"),
        ("CXX", "false", "false failed"),
        (CACHE_VARIABLE, f"{__file__}/cache", f"Set {CACHE_VARIABLE} to a folder"),
    ],
)
def test_without_kernels_plain_pytorch_decodes_and_says_so_once(
    first_start, target_folder, monkeypatch, caplog, variable, value, message
):
    monkeypatch.setenv(variable, value)
    target, (prompt,) = [open_target(target_folder()) for _ in range(2)][1], random_prompts([40])
    assert (target.backend, caplog.text.count("Decoding in plain PyTorch"), message in caplog.text) == ("cpu", 1, True)
    (answer,) = Engine(target, drafter_for(random_head(target), target)).generate(
        [prompt], RequestParams(8, 2, **TOGETHER)
    )
    assert answer.token_ids == stock_greedy(stock_model(target_folder()), prompt, 8)


def test_built_kernels_need_no_compiler(monkeypatch, caplog):
    assert build.load_kernels()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build._first_working.__wrapped__("auto")
    assert not caplog.text


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv(build.VARIABLE, "sse9")
    with pytest.raises(specdec.SpecdecError, match=r"use one of: auto, .*portable, off"):
        build.load_kernels()
