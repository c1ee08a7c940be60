import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from specdec.train.data.features import compute_states
from specdec.train.data.packing import make_pack, subsample_anchors, subsample_depths, whole_chunk
from specdec.train.data.shards import Sample, new_sample
from specdec.train.objectives import loss
from specdec.train.objectives.loss import chunked_loss, label_probs
from tests.heads.parity import objective_for
from tests.tiny import open_target, random_head, random_prompts, stock_model


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        self.size = max(self.size, output.numel() if isinstance(output, torch.Tensor) else 0)
        return output


def test_the_chunked_loss_has_the_plain_value_and_gradients_but_never_all_logits(monkeypatch):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 70 * 500)
    torch.manual_seed(0)
    states, matrix = torch.randn(300, 8, requires_grad=True), torch.randn(500, 8, requires_grad=True)
    teacher, weights = torch.randn(300, 500) * 2, torch.rand(300)
    terms = F.kl_div((states @ matrix.T).log_softmax(-1), teacher.softmax(-1), reduction="none")
    plain = (terms.sum(-1) * weights).sum()
    with LargestTensor() as largest:
        chunked = chunked_loss(states, matrix.split([5, 3], 1), lambda chunk: teacher[chunk].softmax(-1), weights)
        gradients = torch.autograd.grad(chunked * 0.3, (states, matrix))
    torch.testing.assert_close(chunked, plain)
    torch.testing.assert_close(gradients, torch.autograd.grad(plain * 0.3, (states, matrix)), atol=1e-5, rtol=1e-4)
    assert largest.size <= 70 * 500


def test_the_greedy_weight_moves_mass_to_the_best_token():
    labels = label_probs(torch.tensor([[0.2, 0.5, 0.3]]).log(), 0.5)
    torch.testing.assert_close(labels, torch.tensor([[0.1, 0.75, 0.15]]))


@pytest.fixture(params=["llama", "gemma2"])
def setting(request, target_folder):
    target = open_target(target_folder(request.param))
    objective = objective_for(random_head(target), target, 3)
    texts = random_prompts([5, 6, 3, 2, 4, 1, 14])
    two_turns = Sample(torch.tensor(texts[6]), torch.tensor([0, 0, 1, 1, 1, 1, 0, 0, 0, 1, 1, 1, 1, 1]).bool())
    samples = [new_sample(*texts[:2]), new_sample(*texts[2:4]), two_turns]

    def pack(samples):
        states = compute_states(target, samples, objective.head.config.taps)
        chunks = [whole_chunk(number, sample, 3) for number, sample in enumerate(samples)]
        return make_pack(chunks, samples, states, target.info.hidden_size, target.device)

    return objective, samples, pack, stock_model(target_folder(request.param))


@torch.no_grad()
def test_each_row_learns_the_stock_distribution_of_the_answer_token_it_drafts(setting):
    objective, samples, pack, model = setting
    (readout, rows), ids = objective.unroll(pack(samples)), objective.head.target_ids()
    logits = torch.full((3, len(rows.kept[0]), len(ids)), torch.nan)
    logits[rows.depth, rows.anchor] = objective.head.output_layer(readout)
    expected, anchor = 0.0, 0
    for sample in samples:
        teacher = model(sample.tokens[None].long()).logits[0][:, ids].softmax(-1)
        for root in range(1, len(sample.tokens) - 1):
            for depth in range(3):
                if root + depth + 1 < len(sample.tokens) and sample.loss_mask[root : root + depth + 2].all():
                    term = F.kl_div(logits[depth, anchor].log_softmax(-1), teacher[root + depth], reduction="sum")
                    expected += term.item() * 0.8**depth / 2.44
            anchor += bool(sample.loss_mask[root : root + 2].all())
    assert anchor == logits.shape[1] == 5 + 1 + 7
    assert objective(pack(samples))["divergence"].item() == pytest.approx(expected, rel=2e-3)


def test_packed_samples_give_the_gradients_of_separate_ones(setting):
    objective, samples, pack, _ = setting
    parameters = list(objective.parameters())
    together = torch.autograd.grad(objective(pack(samples))["divergence"], parameters)
    apart = sum(objective(pack([samples[index]]))["divergence"] for index in range(3))
    torch.testing.assert_close(together, torch.autograd.grad(apart, parameters), atol=2e-3, rtol=1e-2)
    assert all(gradient.any() for gradient in together)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    ("keys", "window"), [({}, None), ({"kind": "peagle", "layers": 2}, None), ({"layers": 2}, 3), ({}, 2)]
)
@torch.no_grad()
def test_flex_attention_sees_what_the_plain_twin_does(target_folder, keys, window):
    target = open_target(target_folder())
    head, texts = random_head(target, **keys), random_prompts([5, 9, 130, 12, 3, 2])
    for layer in head.layers:
        layer.self_attn.scoring = layer.self_attn.scoring._replace(window=window)
    samples = [new_sample(prompt, answer) for prompt, answer in zip(texts[::2], texts[1::2], strict=True)]
    objective = objective_for(head, target, 4)
    thin = objective.keys.model_copy(update={"keep_ratio": 0.7})
    chunks = [subsample_depths(whole_chunk(number, sample, 4), thin, number) for number, sample in enumerate(samples)]
    pack = make_pack(
        chunks, samples, compute_states(target, samples, head.config.taps), target.info.hidden_size, target.device
    )
    plain, objective.flex = objective.unroll(pack)[0], True
    torch.testing.assert_close(objective.unroll(pack)[0], plain, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    ("kind", "pattern"), [("dflash", (None, False)), ("dspark", (4, True)), ("dflash", (4, False))]
)
@torch.no_grad()
def test_flex_attention_gives_blocks_what_the_plain_twin_does(target_folder, monkeypatch, kind, pattern):
    target, texts = open_target(target_folder()), random_prompts([5, 9, 130, 70, 3, 2])
    head = random_head(target, kind=kind)
    monkeypatch.setattr(type(head.config), "pattern", lambda config, layer: pattern)
    samples = [new_sample(prompt, answer) for prompt, answer in zip(texts[::2], texts[1::2], strict=True)]
    chunks = [subsample_anchors(whole_chunk(number, sample, 3), 50, number) for number, sample in enumerate(samples)]
    states, objective = compute_states(target, samples, head.config.taps), objective_for(head, target, 3)
    pack = make_pack(chunks, samples, states, target.info.hidden_size, target.device)
    plain, objective.flex = objective.unroll(pack)[0], True
    torch.testing.assert_close(objective.unroll(pack)[0], plain, atol=1e-4, rtol=1e-4)
