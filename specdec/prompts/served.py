"""Give each request the settings that a serving engine would, or say which of those are left out."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from specdec.engine.options import with_options
from specdec.engine.requests import Settings, require_known_tokens
from specdec.errors import MissingExtra, SpecdecError
from specdec.prompts.messages import Unusable
from specdec.prompts.served_fields import NUMBERS, OPTION_OF, option_value
from specdec.target.info import TargetInfo
from specdec.target.serving_files import generation_config, load_chat_files, stop_tokens, warn_of_generation_settings

log = logging.getLogger(__name__)

API_DEFAULTS = {"temperature": 1.0}
"""What an engine takes where neither a request nor the generation config says anything."""
NEUTRAL = {
    **{"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    **{"ignore_eos": False, "response_format": {"type": "text"}},
}
REFUSED = "with a setting that an engine would refuse"


class Serving:
    """`explicit` has the options that the user set, which always win. `switch` names the way to turn this on.

    With no `info` the target is unknown, and so only the rows have a say.
    """

    def __init__(self, info: TargetInfo | None, explicit: Mapping[str, Any], as_served: bool, switch: str) -> None:
        self.info, self.explicit, self.as_served, self._switch = info, explicit, as_served, switch
        config = generation_config(info) if info else None
        # vLLM reads just these from a generation config, and reads them whatever its `do_sample` is.
        stated = {name: getattr(config, name, None) for name in (*NUMBERS, "max_new_tokens")}
        self._configured = {name: value for name, value in stated.items() if value is not None}
        self._stops: tuple[int, ...] | None = None
        self._left_out, self._unsupported, self._refusals = Counter[str](), Counter[str](), Counter[str]()

    def options(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The options that a row's served fields add to the explicit ones. Raises `Unusable` if they are wrong."""
        self._unsupported.update(name for name, value in row.items() if name not in OPTION_OF and value)
        if not self.as_served:
            self._left_out.update(self._differing(row))
            return {}
        try:
            options = self._merged(row)
            settings = with_options(Settings(), options)
            if self.info:
                require_known_tokens(settings, self.info.vocab_size)
        except MissingExtra:
            raise
        except SpecdecError as error:
            self._refusals[str(error) if not self._refusals else next(iter(self._refusals))] += 1
            raise Unusable(REFUSED) from error
        return options

    def _merged(self, row: Mapping[str, Any]) -> dict[str, Any]:
        own = {OPTION_OF[name]: option_value(name, value) for name, value in row.items() if name in OPTION_OF}
        options = API_DEFAULTS | self._configured | own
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

    def _differing(self, fields: Mapping[str, Any]) -> list[str]:
        names = []
        for name, value in fields.items():
            if (option := OPTION_OF.get(name)) and option not in self.explicit:
                with suppress(SpecdecError):
                    value = option_value(name, value)
                names += [name] * (value != NEUTRAL.get(option) and (option, value) != ("top_k", -1))
        return names

    def warn_of_rows(self, source: str) -> None:
        """Say what became of the settings of the rows that were read since the last call."""
        if left_out := _counts(self._left_out):
            log.warning("Rows of %s set %s. These are left out; %s applies them.", source, left_out, self._switch)
        if unsupported := _counts(self._unsupported):
            log.warning("Rows of %s set %s. specdec cannot apply these, so those answers differ.", source, unsupported)
        for first, count in self._refusals.items():
            log.warning("%d rows of %s were skipped for their settings. In the first: %s", count, source, first)
        for counter in (self._left_out, self._unsupported, self._refusals):
            counter.clear()

    def warn_of_config(self) -> None:
        if self.info:
            warn_of_generation_settings(self.info, but=NUMBERS)
        if self.info and not self.as_served and (names := self._differing(self._configured)):
            stated = ", ".join(f"{name} {self._configured[name]}" for name in names)
            log.warning(
                "The generation config of %s sets %s. These are left out; %s applies them.",
                *(self.info.name, stated, self._switch),
            )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _counts(counts: Counter[str]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.most_common())
