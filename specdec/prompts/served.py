"""Give each prompt the settings that it is served with: its row's, and the target's generation config's."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from specdec.engine.options import with_options
from specdec.engine.requests import RequestParams, require_known_tokens
from specdec.errors import MissingExtra, SpecdecError
from specdec.prompts.messages import UnusableRow
from specdec.prompts.served_fields import NUMBERS, OPTION_OF, option_value
from specdec.target.info import TargetInfo
from specdec.target.serving_files import generation_config, load_chat_files, stop_tokens, warn_of_generation_settings

log = logging.getLogger(__name__)

API_DEFAULTS = {"temperature": 1.0}
"""What an engine takes where neither a request nor the generation config says anything."""
REFUSED = "with a setting that an engine would refuse"


class OptionResolver:
    """Resolves each prompt's options: the user's `explicit` ones, then its row's, then the generation config's.

    With no `info` the target is unknown, and so only the rows have a say. `as_served` is None by default: a logged
    API request that states no temperature gets the API's, and a plain prompt gets none. True takes every prompt for
    an API request, and False ignores the rows and the config. No row's length limit goes above `longest_answer`.
    """

    def __init__(
        self,
        info: TargetInfo | None,
        explicit: Mapping[str, Any],
        as_served: bool | None = None,
        longest_answer: int | None = None,
    ) -> None:
        self.info, self.explicit, self.as_served, self._longest_answer = info, explicit, as_served, longest_answer
        self._configured = _configured_options(info) if info else {}
        self._stops: tuple[int, ...] | None = None
        self._unsupported, self._refusals = Counter[str](), Counter[str]()

    def defaults(self) -> dict[str, Any]:
        """Return the options of a plain prompt, which states none."""
        return {} if self.as_served is False else self._merged({}, is_request=False)

    def options(self, row: Mapping[str, Any], is_request: bool = False) -> dict[str, Any]:
        """Return the options that a row's fields add to the explicit ones. Raises `UnusableRow` if they are wrong."""
        if self.as_served is False:
            return {}
        self._unsupported.update(name for name, value in row.items() if name not in OPTION_OF and value)
        try:
            if options := self._merged(row, is_request):
                settings = with_options(RequestParams(), options)
                if self.info:
                    require_known_tokens(settings, self.info.vocab_size)
        except MissingExtra:
            raise
        except SpecdecError as error:
            self._refusals[str(error) if not self._refusals else next(iter(self._refusals))] += 1
            raise UnusableRow(REFUSED) from error
        return self.capped(options)

    def capped(self, options: dict[str, Any]) -> dict[str, Any]:
        """Lower the length limit in `options` to `longest_answer`."""
        if self._longest_answer and options.get("max_new_tokens", 0) > self._longest_answer:
            return options | {"max_new_tokens": self._longest_answer}
        return options

    def _merged(self, row: Mapping[str, Any], is_request: bool) -> dict[str, Any]:
        own = {OPTION_OF[name]: option_value(name, value) for name, value in row.items() if name in OPTION_OF}
        options = (API_DEFAULTS if is_request or own or self.as_served else {}) | self._configured | own
        more, endless = options.pop("stop_token_ids", []), options.pop("ignore_eos", False)
        if more or endless:
            options["stop_tokens"] = [*(() if endless else self._target_stops()), *_listed(more)]
        for name in ("top_k", "max_new_tokens"):
            if options.get(name) in (0, -1):  # Engines take these for no limit.
                del options[name]
        return {name: value for name, value in options.items() if name not in self.explicit}

    def _target_stops(self) -> tuple[int, ...]:
        if self._stops is None:
            self._stops = stop_tokens(self.info, load_chat_files(self.info).tokenizer) if self.info else ()
        return self._stops

    def warn_of_rows(self, source: str) -> None:
        """Say what became of the settings of the rows that were read since the last call."""
        if unsupported := _counts(self._unsupported):
            log.warning("Rows of %s set %s. specdec cannot apply these, so those answers differ.", source, unsupported)
        for first, count in self._refusals.items():
            log.warning("%d rows of %s were skipped for their settings. In the first: %s", count, source, first)
        for counter in (self._unsupported, self._refusals):
            counter.clear()

    def warn_of_config(self) -> None:
        if self.info:
            warn_of_generation_settings(self.info)


def _configured_options(info: TargetInfo) -> dict[str, Any]:
    """Read the options that vLLM takes from a generation config, which it does whatever `do_sample` is."""
    config = generation_config(info)
    stated = {name: getattr(config, name, None) for name in (*NUMBERS, "max_new_tokens")}
    options = {name: value for name, value in stated.items() if value is not None}
    samples = config.do_sample or (config.do_sample is None and options.keys() & {"top_k", "top_p", "min_p"})
    return API_DEFAULTS | options if samples else options


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _counts(counts: Counter[str]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.most_common())
