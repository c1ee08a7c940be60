"""`specdec.evaluate`: turn a caller's keyword arguments into an evaluation, and run it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from specdec.api import Name, Setup, TargetSource
from specdec.engine.options import make_params
from specdec.engine.requests import require_known_tokens
from specdec.errors import SpecdecError
from specdec.evaluation import untimed
from specdec.evaluation.plan import Plan
from specdec.evaluation.run import Evaluation
from specdec.evaluation.sweep import Sweep
from specdec.evaluation.workload import Workload
from specdec.prompts.reading import Reading
from specdec.prompts.served import OptionResolver
from specdec.report.model import Report
from specdec.report.results import Finding, Result, Verdict
from specdec.sampling_params import AUTO, OUTPUT_OPTIONS, as_python
from specdec.support.random_state import preserve_random_state
from specdec.target.load import load_target
from specdec.target.snapshot import is_in_memory, named_target

DEFAULT_MAX_NEW_TOKENS = 128
SAVED_MODEL = "SAVED_MODEL"
"""What a report calls a target in memory. In its commands, it stands for the model's folder."""


def evaluate(
    target: TargetSource | None = None,
    drafter: Name | Sequence[Name] = (),
    prompts: Name | Sequence[Name] = "builtin",
    *,
    tokenizer: Any = None,
    limit: int | None = None,
    repeats: int = 1,
    max_new_tokens: int | None = None,
    draft_tokens: int | str | Sequence[int | str | None] | None = 4,
    batch_size: int | Sequence[int] | None = None,
    temperature: float | Sequence[float] | None = None,
    dtype: str = "auto",
    device: str = "auto",
    mode: str = "tuned",
    adapter: Name | None = None,
    allow_pickle: bool = False,
    chat_options: Mapping[str, Any] | None = None,
    reading: Reading | None = None,
    engine: str | Sequence[str] = (),
    oracle: bool = False,
    samples: int | None = None,
    as_served: bool | None = None,
    acceptance_only: bool = False,
    tools: Sequence[Mapping[str, Any]] | None = None,
    draft_device: str | None = None,
    sparse_verify: int | None = None,
    **options: Any,
) -> Report:
    """Measure drafters against plain decoding, and return the report.

    Each `drafter` runs on each source in `prompts`, at every combination of `draft_tokens`,
    `batch_size` and `temperature`. All five may be lists. `limit` caps the prompts of each source.
    `engine` names the serving engines that the verdict is for, `oracle` adds the oracle bound, and
    `samples` is how many prompts the page quotes. `acceptance_only` skips the baseline and the
    timing. `options` are the sampling options of `Model.generate`, and the other keywords are those
    of `load`.
    """
    drafter_names = [str(name) for name in _as_list(drafter)]
    if not drafter_names:
        raise SpecdecError(
            "There is no drafter to evaluate. Name a head's folder or Hub id, or ngram."
        )
    all_options = options | {"max_new_tokens": max_new_tokens, "temperature": temperature}
    explicit_options: dict[str, Any] = {
        name: value
        for name, value in all_options.items()
        if name in OUTPUT_OPTIONS and value is not None
    }
    if batch_size is None:
        batch_size = untimed.BATCH_SIZE if acceptance_only else 1
    sweep = Sweep(
        batch_sizes=_as_list(batch_size),
        draft_tokens=[None if length == AUTO else length for length in _as_list(draft_tokens)],
        temperatures=_as_list(explicit_options.get("temperature", 0.0)),
    )
    token_limit = explicit_options.get("max_new_tokens", DEFAULT_MAX_NEW_TOKENS)
    settings = sweep.settings(make_params(token_limit, **options))
    plan = Plan(settings, repeats, _as_list(engine), oracle, samples, timed=not acceptance_only)

    with preserve_random_state(), named_target(target, tokenizer) as name:
        setup = Setup.of(name, drafter_names, adapter, allow_pickle, draft_device, sparse_verify)
        require_known_tokens(settings[0], setup.info.vocab_size)
        option_resolver = OptionResolver(setup.info, explicit_options, as_served)
        option_resolver.warn_about_generation_config()
        chat = setup.chat(setup.trained_chat_options | dict(chat_options or {}), tools)
        sources = [str(source) for source in _as_list(prompts)]
        workload = Workload(setup.info, chat, sources, limit, reading, option_resolver)
        workload.warn_if_fewer(1 if acceptance_only else settings[-1].batch_size)

        # The weights load last, so that every mistake above is reported at once.
        target_model = load_target(setup.info, dtype, device, mode)
        report = Evaluation(workload, plan, target_model, setup.drafters).run()
    return _rename_target(report, str(name)) if is_in_memory(target, tokenizer) else report


def _rename_target(value: Any, snapshot: str) -> Any:
    """Copy a report, or a part of one, with `SAVED_MODEL` for the path of a temporary snapshot."""
    if isinstance(value, str):
        return value.replace(snapshot, SAVED_MODEL)
    if isinstance(value, list):
        return [_rename_target(item, snapshot) for item in value]
    if isinstance(value, dict):
        return {key: _rename_target(item, snapshot) for key, item in value.items()}
    if isinstance(value, Report | Result | Verdict | Finding):
        return replace(value, **_rename_target(vars(value), snapshot))
    return value


def _as_list(value: Any) -> list[Any]:
    """Return a sequence as a list, and any other value, strings included, as a list of one.

    NumPy and torch values become plain Python ones.
    """
    value = as_python(value)
    if isinstance(value, Sequence) and not isinstance(value, str | Path):
        return [as_python(item) for item in value]
    return [value]
