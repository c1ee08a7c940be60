import sys

import pytest

from specdec.drafters import lookup
from specdec.drafters.lookup import NGRAMS, SUFFIX
from tests.tiny import random_prompts

VARIANTS = NGRAMS | {"suffix": SUFFIX}


def guess(variant, text, n=2, m=4, earlier=()):
    drafter = VARIANTS[variant].build(n, m)
    for answer in earlier:
        drafter.remember(answer.encode())
    return bytes(drafter.guess(drafter.open(text.encode()), m).tokens).decode()


@pytest.mark.parametrize(
    ("variant", "text", "options", "expected"),
    [
        ("longest", "xab1234 ab5678 xab", {"n": 3}, "1234"),
        ("longest", "xab1234 ab5678 yab", {"n": 3}, "5678"),
        ("longest", "0xyxy", {"m": 5}, "xyxyx"),
        ("simple", "xab1234 yab", {"n": 3}, ""),
        ("simple", "ab1234 ab5678 ab", {}, "5678"),
        ("map-k", "ab1ab", {}, ""),
        ("map-k", "ab1234 ab", {}, "1234"),
        ("map-k", "ab1234 ab1278 ab", {}, "12"),
        ("map-k4v", "ab1234 ab5678 ab", {}, ""),
        ("map-k4v", "ab1234 ab1234 ab1278 ab", {}, "12"),
        ("mod", "ab", {"earlier": ["ab1234"]}, "1234"),
        ("mod", "ab", {"earlier": ["ab12"]}, ""),
        ("cache", "ab1 ab1 ab2 ab", {"m": 2}, "1 "),
        ("cache", "ab1 ab2 ab3 ab", {}, ""),
        ("suffix", "ab12 ab12 ab34 ab", {"m": 2, "n": 2}, "12"),
        ("suffix", "long ab12 -ab34 -ab34 long ab", {"m": 2, "n": 2}, "12"),
        ("suffix", "so ab", {"earlier": ["so ab12", "34"]}, "12"),
        ("longest", "so ab", {"earlier": ["so ab12"]}, ""),
    ],
)
def test_each_variant_follows_its_rule(variant, text, options, expected):
    assert guess(variant, text, **options) == expected


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_lookups_work_does_not_grow_with_the_context(variant):
    """Counted in lines run, which a busy machine does not change."""

    def lines(length):
        drafter, count = VARIANTS[variant].build(4, 8), 0
        text = drafter.open(random_prompts([length], vocab=3)[0])

        def trace(*_):
            nonlocal count
            count += 1
            return trace

        sys.settrace(trace)
        try:
            for token in random_prompts([50], seed=1, vocab=3)[0]:
                drafter.guess(text, 8)
                text.extend([token])
        finally:
            sys.settrace(None)
        return count

    assert lines(50_000) < 1.5 * lines(2_000)


def test_memory_of_earlier_answers_is_bounded(monkeypatch):
    monkeypatch.setattr(lookup, "REMEMBERED_TOKENS", 5)
    assert guess("suffix", "ab", earlier=["ab1234", "uvwxyz"]) == "1234"
    assert guess("suffix", "ab", earlier=["ab1234", "uvwxyz", "q"]) == ""
