import pytest
import torch
from scipy.stats import chisquare

from specdec.ops.sampling import BatchSampling, Sampling, sample_from_weights
from specdec.ops.verify import Draft, verify

ROWS = 60000
SAMPLED = BatchSampling.of([Sampling(1.0)] * ROWS)
# The target is a Markov chain over three tokens, and so is the drafter. Each lacks a step that the other has.
TARGET = torch.tensor([[0.6, 0.3, 0.1], [0.0, 0.5, 0.5], [0.2, 0.2, 0.6]])
DRAFTER = torch.tensor([[0.2, 0.8, 0.0], [0.4, 0.3, 0.3], [0.1, 0.6, 0.3]])


def sampled_chain(root, valid=None):
    first = sample_from_weights(DRAFTER[root], torch.rand(ROWS))
    tokens = torch.stack([first, sample_from_weights(DRAFTER[first], torch.rand(ROWS))], 1)
    return Draft(tokens, torch.stack([DRAFTER[root], DRAFTER[first]], 1), valid=valid)


def ended_chain(root):
    draft = sampled_chain(root)
    return draft._replace(valid=torch.stack([root >= 0, draft.tokens[:, 0] != 0], 1))


def fixed_tree(root):
    return Draft(
        torch.tensor([[1, 0, 2, 1, 0]]).expand(ROWS, -1), parents=torch.tensor([[0, 0, 1, 1, 2]]).expand(ROWS, -1)
    )


DRAFTS = {
    "sampled chain": sampled_chain,
    "ragged sampled chain": lambda root: sampled_chain(root, torch.arange(2) < torch.randint(3, (ROWS, 1))),
    "chain that ends after some tokens": ended_chain,
    "fixed chain": lambda root: Draft(torch.stack([root, 2 - root], 1)),
    "tree": fixed_tree,
}


def p_value(propose, as_block=False):
    """Of the first three emitted tokens, against the target's own probs."""
    torch.manual_seed(0)
    root, length, text = torch.zeros(ROWS).long(), torch.zeros(ROWS, 1).long(), torch.zeros(ROWS, 20).long()
    for _ in range(3):
        draft = propose(root)
        nodes = torch.cat([root[:, None], draft.tokens], 1)
        accepted, root, path = verify(draft, TARGET[nodes].log(), SAMPLED, torch.rand(nodes.shape), as_block)
        emitted = (
            (nodes if path is None else nodes.gather(1, path)).roll(-1, 1).scatter(1, accepted[:, None], root[:, None])
        )
        text.scatter_(1, length + torch.arange(nodes.shape[1]), emitted)
        length += accepted[:, None] + 1
    counts = (text[:, :3] @ torch.tensor([9, 3, 1])).bincount(minlength=27).double()
    probs = torch.einsum("a,ab,bc->abc", TARGET[0], TARGET, TARGET).flatten().double()
    if counts[probs == 0].any():
        return 0.0
    return chisquare(counts[probs > 0], probs[probs > 0] / probs.sum() * ROWS).pvalue


@pytest.mark.parametrize("kind", DRAFTS)
def test_the_emitted_text_has_the_targets_distribution(kind):
    assert p_value(DRAFTS[kind]) > 0.001


@pytest.mark.parametrize("kind", [kind for kind in DRAFTS if kind not in ("fixed chain", "tree")])
def test_so_it_has_under_block_verification(kind):
    assert p_value(DRAFTS[kind], as_block=True) > 0.001


@pytest.mark.parametrize(("as_block", "expected"), [(False, 10 / 9), (True, 11 / 9)])
def test_the_example_of_block_verifications_paper_accepts_as_many_as_it_says(as_block, expected):
    """Sun et al. (2024), section 2: two tokens, which the drafter likes the other way round."""
    torch.manual_seed(0)
    q, logits = torch.tensor([2 / 3, 1 / 3]).expand(ROWS, 2, 2), torch.tensor([1 / 3, 2 / 3]).log().expand(ROWS, 3, 2)
    verdict = verify(
        Draft(sample_from_weights(q, torch.rand(ROWS, 2)), q), logits, SAMPLED, torch.rand(ROWS, 3), as_block
    )
    assert verdict.accepted.float().mean().item() == pytest.approx(expected, abs=0.015)


def test_the_same_test_rejects_a_draft_that_misstates_its_distribution():
    def propose(root):
        return sampled_chain(root)._replace(tokens=DRAFTER[root].argmax(-1)[:, None].expand(-1, 2))

    assert p_value(propose) < 1e-9


def test_sampled_drafts_pass_as_often_as_the_distributions_overlap():
    torch.manual_seed(0)
    root = torch.zeros(ROWS).long()
    draft = sampled_chain(root)
    logits = TARGET[torch.cat([root[:, None], draft.tokens], 1)].log()
    accepted = verify(draft, logits, SAMPLED, torch.rand(ROWS, 3)).accepted
    assert (accepted > 0).float().mean().item() == pytest.approx(0.2 + 0.3, abs=0.01)


def test_greedy_stops_at_the_first_miss_or_invalid_token():
    logits = torch.eye(4)[torch.tensor([1, 2, 3, 0])].expand(3, -1, -1)
    tokens = torch.tensor([[1, 2, 3], [1, 0, 3], [1, 2, 3]])
    valid = torch.tensor([[1, 1, 1], [1, 1, 1], [1, 1, 0]]).bool()
    verdict = verify(Draft(tokens, valid=valid), logits, BatchSampling.of([Sampling()] * 3), torch.zeros(3, 4))
    assert (verdict.accepted.tolist(), verdict.token.tolist()) == ([3, 1, 2], [0, 2, 3])
