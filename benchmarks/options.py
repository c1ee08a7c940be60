"""What penalties and schemas do to a head's accept length, and what options cost a batch that does not use them."""

import argparse
import statistics
from dataclasses import replace
from typing import Any

import specdec
from benchmarks.acceptance import DRAFTS, figure
from benchmarks.baseline import builtin_ids
from benchmarks.drafters import MIXED, REFERENCE
from specdec.api import Model, encode_conversation
from specdec.engine.engine import Engine
from specdec.engine.options import make_params
from specdec.evaluation.timing import timed_generate
from specdec.support.hardware import keep_freed_memory

PENALTIES: list[dict[str, Any]] = [
    {},
    *({"repetition_penalty": value} for value in (1.05, 1.1, 1.3)),
    *({"presence_penalty": value} for value in (0.5, 1.5)),
    {"frequency_penalty": 0.5},
]
FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "summary": {"type": "string", "maxLength": 160},
    "size": {"enum": ["small", "medium", "large"]},
    "age_in_years": {"type": "integer", "minimum": 0, "maximum": 9999},
    "keywords": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
BY_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
FORMATS: dict[str, dict[str, Any]] = {
    "free text": {},
    "any object": {"response_format": {"type": "json_object"}},
    "a schema": BY_SCHEMA,
}
THINGS = ("cat", "bridge", "violin", "oak tree", "bicycle", "library", "volcano", "robot", "river", "castle")
ASKING = ("Describe a {} as JSON, with the keys {}.", "Invent a {}. Answer with one JSON object that has: {}.")
EVERY_OPTION = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "logit_bias": {5: 1}, "stop": "zzz"} | BY_SCHEMA
TURNS = 40


def json_prompts(model: Model, limit: int | None = None) -> list[list[int]]:
    texts = [asking.format(thing, ", ".join(FIELDS)) for asking in ASKING for thing in THINGS]
    return [encode_conversation(model.chat, text, model.engine.target.max_model_len) for text in texts[:limit]]


def idle_cost(model: Model, prompts: list[list[int]], turns: int) -> float:
    """Rounds of plain requests in an engine that has served every option, over those in one that never has."""
    fresh, settings = Engine(model.engine.target, model.engine.proposers), make_params(24, draft_tokens=DRAFTS)
    model.engine.generate(prompts[:4], make_params(8, draft_tokens=DRAFTS, batch_size=4, **EVERY_OPTION))
    ratios = []
    for turn in range(turns):
        engines = (model.engine, fresh)[:: -1 if turn % 2 else 1]
        seconds = {
            each: timed_generate(each, [prompts[turn % len(prompts)]], settings)[1].decode_seconds for each in engines
        }
        ratios.append(seconds[model.engine] / seconds[fresh])
    return statistics.median(ratios)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head", default=REFERENCE)
    parser.add_argument("--limit", type=int, default=30)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    given = parser.parse_args(argv)
    keep_freed_memory()
    model = specdec.load(drafter=given.head, dtype="float32")
    mixed, asking = builtin_ids(model.chat, MIXED, given.limit), json_prompts(model, given.limit)
    common = {"max_new_tokens": given.max_new_tokens, "draft_tokens": DRAFTS, "batch_size": 15}
    for options in PENALTIES:
        answers = model.engine.generate(mixed, make_params(**common, **options))
        print(f"{options or 'no penalty'}: {figure(answers)}", flush=True)
    for name, options in FORMATS.items():
        settings = make_params(**common, **options)
        ours, plainer = (model.engine.generate(asking, replace(settings, drafts_forced=x)) for x in (True, False))
        print(f"{name}: {figure(ours)}; without forced drafts {figure(plainer)}", flush=True)
    print(f"With options unused, rounds take {idle_cost(model, mixed, min(TURNS, 2 * given.limit)):.3f}x the time")


if __name__ == "__main__":
    main()
