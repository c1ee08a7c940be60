"""The block pool and its prefix cache, against a model of what each block holds."""

import random

import pytest

from specdec.engine.blocks import BlockPool
from specdec.ops.kv_cache import BLOCK_SIZE, blocks_for


def cached(pool, tokens, drafted=0):
    blocks = pool.allocate(blocks_for(len(tokens) - 1))
    pool.publish(blocks, tokens, len(tokens) - 1, drafted)
    pool.release(blocks)


def test_a_position_matches_only_if_the_next_token_does_too():
    pool, text = BlockPool(9), list(range(100))
    cached(pool, text, drafted=80)
    for common, shared, length in [(64, 1, 63), (65, 2, 64), (70, 2, 69), (100, 3, 99), (5, 0, 0)]:
        match = pool.match([*text[:common], -1, -1])
        assert (len(match.shared), match.length, match.drafted) == (shared, length, min(length, 80))


@pytest.mark.parametrize("length", [3, 64, 70])
def test_a_whole_prompt_matches_for_the_target_and_its_last_block_is_never_shared(length):
    pool, text = BlockPool(9), list(range(100))
    cached(pool, text, drafted=99)
    match = pool.match(text[:length])
    assert (match.length, match.drafted, len(match.shared)) == (length, length - 1, (length - 1) // BLOCK_SIZE)


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    pool, (first, second) = BlockPool(6), ([n] * 97 for n in range(2))
    cached(pool, first)
    cached(pool, second)
    match = pool.match(first)
    pool.hold(match)
    pool.release(match.shared)
    pool.allocate(2)
    assert (pool.match(first).length, pool.match(second).length, pool.num_used) == (96, 32, 2)


@pytest.mark.parametrize("seed", range(5))
def test_every_match_holds_what_it_claims_and_no_block_is_lost(seed):
    luck, pool, contents, running, hits = random.Random(seed), BlockPool(24), {}, [], 0
    stems = [[luck.randrange(3) for _ in range(150)] for _ in range(3)]
    for _ in range(400):
        tokens = luck.choice(stems)[: luck.randrange(1, 150)] + [
            luck.randrange(3) for _ in range(luck.randrange(1, 40))
        ]
        match = pool.match(tokens)
        sources = [*match.shared, match.partial]
        for position in range(min(match.length, len(tokens) - 1)):
            assert contents[sources[position // BLOCK_SIZE].id][position % BLOCK_SIZE] == tokens[: position + 2]
        hits += match.length > BLOCK_SIZE
        pool.hold(match)
        while pool.num_available < blocks_for(len(tokens)) or (running and luck.random() < 0.4):
            pool.release(running.pop(luck.randrange(len(running))))
        blocks = match.shared + pool.allocate(blocks_for(len(tokens)) - len(match.shared))
        for number, block in list(enumerate(blocks))[len(match.shared) :]:
            contents[block.id] = [tokens[: number * BLOCK_SIZE + offset + 2] for offset in range(BLOCK_SIZE)]
        pool.publish(blocks, tokens, len(tokens) - 1, 0)
        running.append(blocks)
        assert pool.num_used == len({block.id for own in running for block in own})
    for blocks in running:
        pool.release(blocks)
    assert hits > 100
    assert sorted(block.id for block in pool.allocate(24)) == list(range(1, 25))
