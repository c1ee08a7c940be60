from itertools import product

import pytest
import torch
from scipy.stats import chisquare
from transformers import TopKLogitsWarper, TopPLogitsWarper

from specdec import verify
from specdec.decoder.loop import Decoder
from specdec.decoder.requests import Settings
from specdec.drafters.load import drafter_for
from specdec.sampling import Sampling, draw
from tests.tiny import KINDS, open_target, random_head, save_target, stock_model

VOCAB, LENGTH, SAMPLES, PROMPT = 5, 4, 4000, [3, 2, 4]
SETTINGS = [Sampling(1.0), Sampling(1.5, top_k=3), Sampling(0.8, top_p=0.85)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_target("llama", tmp_path_factory.mktemp("five"), vocab_size=VOCAB, num_hidden_layers=3)


@torch.no_grad()
def stock_law(folder, sampling):
    """The probability of every possible answer."""
    answers = torch.tensor(list(product(range(VOCAB), repeat=LENGTH)))
    logits = stock_model(folder)(torch.cat([torch.tensor(PROMPT).expand(len(answers), -1), answers], 1)).logits
    scores = logits[:, len(PROMPT) - 1 : -1].flatten(0, 1) / sampling.temperature
    scores = TopKLogitsWarper(sampling.top_k)(None, scores) if sampling.top_k else scores
    scores = TopPLogitsWarper(sampling.top_p)(None, scores) if sampling.top_p else scores
    return scores.double().softmax(-1).gather(1, answers.view(-1, 1)).view(-1, LENGTH).prod(1)


def p_value(folder, sampling, kind="eagle3"):
    target = open_target(folder)
    drafter = drafter_for(random_head(target, kind=kind, draft_vocab=4, layers=1), target) if kind else None
    settings = Settings(LENGTH, 2, sampling, batch_size=1000, stop_tokens=())
    answers = Decoder(target, drafter).generate([PROMPT] * SAMPLES, settings)
    if kind:
        assert {round_.accepted for answer in answers for round_ in answer.rounds} == {0, 1, 2}
    numbers = torch.tensor([answer.token_ids for answer in answers]) @ VOCAB ** torch.arange(LENGTH - 1, -1, -1)
    counts, expected = numbers.bincount(minlength=VOCAB**LENGTH).double(), stock_law(folder, sampling) * SAMPLES
    if counts[expected == 0].any():
        return 0.0
    # Answers too rare for the test share a bin with the most likely one.
    bins = torch.where(expected < 5, expected.argmax(), torch.arange(len(expected)))
    counts, expected = bins.bincount(counts), bins.bincount(expected)
    return chisquare(counts[expected > 0], expected[expected > 0]).pvalue


@pytest.mark.parametrize(
    ("sampling", "kind"), [*product(SETTINGS, [None, "eagle3"]), *product(SETTINGS[1:2], KINDS[1:])], ids=str
)
def test_sampled_answers_follow_the_stock_model(folder, sampling, kind):
    assert p_value(folder, sampling, kind) > 0.001


def resample_from_the_target(exact, draft, q, p, noise):
    verdict = exact(draft, q, p, noise)
    return verdict._replace(token=draw(p[torch.arange(len(p)), verdict.accepted], noise[:, -1]))


def accept_too_readily(exact, draft, q, p, noise):
    return exact(draft, q, p, torch.cat([noise[:, :-1] * 0.6, noise[:, -1:]], 1))


@pytest.mark.parametrize("biased", [resample_from_the_target, accept_too_readily])
def test_a_biased_verifier_fails_the_same_test(folder, biased, monkeypatch):
    exact = verify._reject
    monkeypatch.setattr(verify, "_reject", lambda *args: biased(exact, *args))
    assert p_value(folder, SETTINGS[0]) < 1e-6
