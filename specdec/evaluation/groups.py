"""Break acceptance down by a prompt's category, length, turn and options, and output position."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from specdec.engine.options import with_options
from specdec.engine.requests import RequestOutput, RequestParams, Round
from specdec.evaluation.records import EvalPrompt, Runs
from specdec.report.metrics import Acceptance
from specdec.report.results import Group
from specdec.sampling_params import OPTION_SPECS
from specdec.support.images import images_of
from specdec.target.grammar import ANY_OBJECT

FIRST_PROMPT_LENGTH_BUCKET = 64
FIRST_POSITION_BUCKET = 16
"""The upper ends of the first buckets, in tokens. Each later bucket ends twice as high."""
MAX_VALUES_PER_OPTION = 6
"""An option with more distinct values than this makes one group, not one for each value."""

GroupKeys = Callable[[EvalPrompt], Iterable[Any]]
"""Returns the keys of the groups that a prompt belongs to."""


def option_labels_of(settings: RequestParams) -> Iterator[str]:
    """Yield a report label, such as `top_k 40`, for each option that affects the completion.

    The temperature, the length limit and the stop tokens are left out. No label holds a user's
    text.
    """
    sampler_options = {} if settings.sampling.greedy else vars(settings.sampling)
    options = {**sampler_options, **vars(settings.adjustments), "stop": settings.stop}
    options.pop("temperature", None)
    for name, value in options.items():
        label = OPTION_SPECS[name].label(value)
        if label:
            yield label
    if settings.schema:
        yield "json_object" if settings.schema == ANY_OBJECT else "json_schema"


def breakdowns(
    runs: Runs, plain: Runs | None, settings: RequestParams, as_served: bool
) -> dict[str, Any]:
    """Return a result's `by_category`, `by_prompt_length` and other breakdowns, by field name.

    A group has a speedup only if the `plain` decoding runs are given. `by_setting` is empty unless
    `as_served`, `by_modality` unless some prompt has an image, and `by_turn` with a single turn.
    """
    first_spellings: dict[str, str] = {}

    def category_keys(prompt: EvalPrompt) -> list[str]:
        """Return the prompt's category, if any, as first spelt: case does not split a group."""
        category = prompt.encoded.category
        return [first_spellings.setdefault(category.casefold(), category)] if category else []

    def option_labels(prompt: EvalPrompt) -> list[str]:
        """Return the labels of the options that the prompt ran with, the temperature first."""
        params = with_options(settings, prompt.encoded.options)
        sampling = params.sampling
        temperature = "greedy" if sampling.greedy else f"temperature {sampling.temperature:g}"
        return [temperature, *option_labels_of(params)]

    def modality_keys(prompt: EvalPrompt) -> list[str]:
        return ["image" if images_of(prompt.encoded.ids) else "text"]

    def length_keys(prompt: EvalPrompt) -> list[int]:
        return [_bucket_end(len(prompt.encoded.ids), FIRST_PROMPT_LENGTH_BUCKET)]

    by_category = _measure_groups(category_keys, runs, plain)
    by_turn = _measure_groups(lambda prompt: [f"turn {prompt.turn + 1}"], runs, plain)
    by_modality = _measure_groups(modality_keys, runs, plain)
    by_length = _measure_groups(length_keys, runs, plain)
    by_option = {}
    if as_served:
        option_keys = _merge_many_valued_options(option_labels, runs.prompts)
        by_option = _measure_groups(option_keys, runs, plain)
    return {
        "accept_length_by_category": {
            category: group.accept_length for category, group in by_category.items()
        },
        "by_category": by_category,
        "by_prompt_length": {
            _bucket_label(end, FIRST_PROMPT_LENGTH_BUCKET): by_length[end]
            for end in sorted(by_length)
        },
        "by_modality": by_modality if "image" in by_modality else {},
        "by_turn": by_turn if len(by_turn) > 1 else {},
        "by_setting": dict(sorted(by_option.items())),
        "by_answer_position": _group_by_position(runs.outputs),
    }


def _merge_many_valued_options(labels_of: GroupKeys, prompts: list[EvalPrompt]) -> GroupKeys:
    """Wrap `labels_of` so that an option with many values among `prompts` makes a single group.

    A label such as `top_k 40` becomes `top_k` past `MAX_VALUES_PER_OPTION` distinct values.
    """
    labels_by_option = defaultdict[str, set[str]](set)
    for prompt in prompts:
        for label in labels_of(prompt):
            labels_by_option[label.split()[0]].add(label)

    def merged_labels(prompt: EvalPrompt) -> Iterator[str]:
        for label in labels_of(prompt):
            option = label.split()[0]
            yield option if len(labels_by_option[option]) > MAX_VALUES_PER_OPTION else label

    return merged_labels


def _bucket_end(count: int, first_end: int) -> int:
    """Round `count` up to a power of two, and to at least `first_end`."""
    return max(first_end, 1 << (count - 1).bit_length())


def _bucket_label(end: int, first_end: int) -> str:
    """Return the range of the bucket that ends at `end`, such as `65-128`; the first is from 1."""
    start = 1 if end == first_end else end // 2 + 1
    return f"{start}-{end}"


def _group_by_position(outputs: list[RequestOutput]) -> dict[str, Group]:
    """Return the accept length for each bucket of positions in the output, by the bucket's label.

    A round counts at the position of its first draft token. A group's prompts are those whose
    outputs have a round in its bucket.
    """
    rounds_by_bucket = defaultdict[int, list[Round]](list)
    outputs_by_bucket = defaultdict[int, set[int]](set)
    for index, output in enumerate(outputs):
        position = 2  # The first token comes from the prefill.
        for round_ in output.rounds:
            end = _bucket_end(position, FIRST_POSITION_BUCKET)
            rounds_by_bucket[end].append(round_)
            outputs_by_bucket[end].add(index)
            position += round_.accepted + 1
    groups = {}
    for end in sorted(rounds_by_bucket):
        accept_length = Acceptance.of(rounds_by_bucket[end], 0).length
        label = _bucket_label(end, FIRST_POSITION_BUCKET)
        groups[label] = Group(len(outputs_by_bucket[end]), accept_length, None)
    return groups


def _measure_groups(keys_of: GroupKeys, runs: Runs, plain: Runs | None) -> dict[Any, Group]:
    """Return the prompt count, accept length and decode speedup of each group of prompts.

    `keys_of` gives the groups that a prompt belongs to. A speedup needs the `plain` decoding runs.
    """
    timed_outputs = _split_outputs(keys_of, runs.timed)
    plain_outputs = _split_outputs(keys_of, plain.timed if plain else ())
    all_outputs = _split_outputs(keys_of, zip(runs.prompts, runs.outputs, strict=True))
    groups = {}
    for key, outputs in all_outputs.items():
        rounds = (round_ for output in outputs for round_ in output.rounds)
        speed = _decode_tokens_per_second(timed_outputs[key])
        plain_speed = _decode_tokens_per_second(plain_outputs[key])
        speedup = speed / plain_speed if speed and plain_speed else None
        groups[key] = Group(len(outputs), Acceptance.of(rounds, 0).length, speedup)
    return groups


def _split_outputs(
    keys_of: GroupKeys, pairs: Iterable[tuple[EvalPrompt, RequestOutput]]
) -> defaultdict[Any, list[RequestOutput]]:
    """Collect each output under every group key of its prompt."""
    outputs_by_key = defaultdict[Any, list[RequestOutput]](list)
    for prompt, output in pairs:
        for key in keys_of(prompt):
            outputs_by_key[key].append(output)
    return outputs_by_key


def _decode_tokens_per_second(outputs: list[RequestOutput]) -> float:
    """Return the pooled decode speed of `outputs` after their first tokens, or 0 with no others."""
    num_tokens = sum(len(output.token_ids) - 1 for output in outputs)
    if not num_tokens:
        return 0
    return num_tokens / sum(output.arrivals[-1] - output.arrivals[0] for output in outputs)
