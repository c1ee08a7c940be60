"""`specdec.evaluate`: from a caller's keywords to an evaluation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specdec.api import Name, Setup
from specdec.engine.options import SHAPING, as_python, make_params
from specdec.engine.requests import AUTO, require_known_tokens
from specdec.errors import SpecdecError
from specdec.evaluation import untimed
from specdec.evaluation.run import Evaluation, Plan
from specdec.evaluation.sweep import Sweep
from specdec.evaluation.workload import Workload
from specdec.prompts.reading import Reading
from specdec.prompts.served import OptionResolver
from specdec.report.model import Report
from specdec.target.load import load_target

DEFAULT_MAX_NEW_TOKENS = 128


def evaluate(
    target: Name | None = None,
    drafter: Name | Sequence[Name] = (),
    prompts: Name | Sequence[Name] = "builtin",
    *,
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
    """Measure each drafter on each prompt source, against plain decoding, at every combination of `draft_tokens`,
    `batch_size` and `temperature`. `options` are as for `Model`."""
    names = list(map(str, _listed(drafter)))
    if not names:
        raise SpecdecError("There is no drafter to evaluate. Name a head's folder or Hub id, or ngram.")
    given: dict[str, Any] = options | {"max_new_tokens": max_new_tokens, "temperature": temperature}
    explicit = {name: value for name, value in given.items() if name in SHAPING and value is not None}
    if batch_size is None:
        batch_size = untimed.BATCH_SIZE if acceptance_only else 1
    lengths = [None if length == AUTO else length for length in _listed(draft_tokens)]
    sweep = Sweep(_listed(batch_size), lengths, _listed(explicit.get("temperature", 0.0)))
    settings = sweep.settings(make_params(explicit.get("max_new_tokens", DEFAULT_MAX_NEW_TOKENS), **options))
    plan = Plan(settings, repeats, _listed(engine), oracle, samples, timed=not acceptance_only)
    setup = Setup.of(target, names, adapter, allow_pickle, draft_device, sparse_verify)
    require_known_tokens(settings[0], setup.info.vocab_size)
    serving = OptionResolver(setup.info, explicit, as_served)
    serving.warn_of_config()
    chat = setup.chat(setup.trained_chat_options | dict(chat_options or {}), tools)
    sources = list(map(str, _listed(prompts)))
    workload = Workload(setup.info, chat, sources, limit, reading, serving)
    workload.warn_if_fewer(1 if acceptance_only else settings[-1].batch_size)
    return Evaluation(workload, plan, load_target(setup.info, dtype, device, mode), setup.drafters).run()


def _listed(given: Any) -> list[Any]:
    given = as_python(given)
    return list(map(as_python, given)) if isinstance(given, Sequence) and not isinstance(given, str | Path) else [given]
