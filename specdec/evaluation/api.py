"""`specdec.evaluate`: from a caller's keywords to an evaluation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specdec.api import Name, Setup
from specdec.engine.options import SHAPING, as_python, make_settings
from specdec.engine.requests import AUTO, require_known_tokens
from specdec.errors import SpecdecError
from specdec.evaluation import untimed
from specdec.evaluation.run import Evaluation, Plan
from specdec.evaluation.sweep import Sweep
from specdec.evaluation.workload import Workload
from specdec.prompts.reading import Reading
from specdec.prompts.served import Serving
from specdec.report.model import Report
from specdec.target.load import load_target


class _DefaultCount(int):
    """A default that can be told from the same number, given by a caller."""


class _DefaultNumber(float):
    """The same, for a float."""


LENGTH, BATCH_SIZE, TEMPERATURE = _DefaultCount(128), _DefaultCount(1), _DefaultNumber(0.0)


def evaluate(
    target: Name | None = None,
    drafter: Name | Sequence[Name] = (),
    prompts: Name | Sequence[Name] = "builtin",
    *,
    limit: int | None = None,
    repeats: int = 1,
    max_new_tokens: int = LENGTH,
    draft_tokens: int | str | Sequence[int | str | None] | None = 4,
    batch_size: int | Sequence[int] = BATCH_SIZE,
    temperature: float | Sequence[float] = TEMPERATURE,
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
    """Measure each drafter on each prompt source, against plain decoding, at every combination of `draft_tokens`,
    `batch_size` and `temperature`. `options` are as for `Model`."""
    names = list(map(str, _listed(drafter)))
    if not names:
        raise SpecdecError("There is no drafter to evaluate. Name a head's folder or Hub id, or ngram.")
    given: dict[str, Any] = options | {"max_new_tokens": max_new_tokens, "temperature": temperature}
    explicit = {
        name: value
        for name, value in given.items()
        if name in SHAPING and value is not None and not isinstance(value, _DefaultCount | _DefaultNumber)
    }
    if batch_size is BATCH_SIZE:
        batch_size = untimed.BATCH_SIZE if acceptance_only else int(BATCH_SIZE)
    lengths = [None if length == AUTO else length for length in _listed(draft_tokens)]
    sweep = Sweep(_listed(batch_size), lengths, _listed(explicit.get("temperature", float(TEMPERATURE))))
    settings = sweep.settings(make_settings(explicit.get("max_new_tokens", int(LENGTH)), **options))
    plan = Plan(settings, repeats, _listed(engine), oracle, samples, timed=not acceptance_only)
    setup = Setup.of(target, names, adapter, allow_pickle, draft_device, sparse_verify)
    require_known_tokens(settings[0], setup.info.vocab_size)
    serving = Serving(setup.info, explicit, as_served)
    serving.warn_of_config()
    chat = setup.chat(setup.trained_chat_options | dict(chat_options or {}), tools)
    sources = list(map(str, _listed(prompts)))
    workload = Workload(setup.info, chat, sources, limit, reading, serving)
    workload.warn_if_fewer(1 if acceptance_only else settings[-1].batch_size)
    return Evaluation(workload, plan, load_target(setup.info, dtype, device, mode), setup.drafters).run()


def _listed(given: Any) -> list[Any]:
    given = as_python(given)
    return list(map(as_python, given)) if isinstance(given, Sequence) and not isinstance(given, str | Path) else [given]
