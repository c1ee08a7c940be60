"""Resolve the options that a prompt is served with, from its row and the generation config."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from specdec.engine.options import with_options
from specdec.engine.requests import RequestParams, require_known_tokens
from specdec.errors import MissingExtra, SpecdecError
from specdec.prompts.messages import UnusableRow
from specdec.prompts.served_fields import OPTION_BY_FIELD, clean_cell, fields_to_options
from specdec.sampling_params import OPTION_SPECS, SamplingParams, option_names
from specdec.target.info import TargetInfo
from specdec.target.serving_files import (
    generation_config,
    load_chat_files,
    stop_tokens,
    warn_of_generation_settings,
)

log = logging.getLogger(__name__)

API_DEFAULTS = {"temperature": 1.0}
"""What a serving engine uses where neither the request nor the generation config says anything."""
GENERATION_CONFIG_OPTIONS = tuple(
    name
    for name in (*option_names("sampler", "penalties"), *option_names("output"))
    if OPTION_SPECS[name].in_generation_config
)
INVALID_OPTIONS_REASON = "with a setting that an engine would refuse"
"""The stored reason for skipping a row whose options are invalid."""


class OptionResolver:
    """Resolves each prompt's options from its row and from the target's generation config.

    The user's `explicit` options come first, then the row's, then the generation config's. With no
    `info` the target is unknown, and so only the rows count. No row's `max_new_tokens` goes above
    `longest_answer`.

    With `as_served` None, a logged API request that states no temperature gets the API's default
    of 1, and a plain prompt gets none. True treats every prompt as an API request. False ignores
    both the rows and the generation config.
    """

    def __init__(
        self,
        info: TargetInfo | None,
        explicit: Mapping[str, Any],
        as_served: bool | None = None,
        longest_answer: int | None = None,
    ) -> None:
        self.info = info
        self.explicit = explicit
        self.as_served = as_served
        self._max_new_tokens_cap = longest_answer
        self._config_options = _generation_config_options(info) if info else {}
        self._cached_stop_tokens: tuple[int, ...] | None = None
        self._unsupported_field_counts = Counter[str]()
        self._num_invalid_rows = 0
        self._first_error = ""

    def defaults(self) -> dict[str, Any]:
        """Return the options for a plain prompt, which states none, except the explicit ones."""
        return {} if self.as_served is False else self._merge({}, is_request=False)

    def options(self, row: Mapping[str, Any], is_request: bool = False) -> dict[str, Any]:
        """Return the options for a logged prompt, to be applied on top of the explicit ones.

        `row` is the result of `read_logged_fields`, and `is_request` says whether the row was an
        API request. Raises `UnusableRow` if an option is invalid. Invalid rows and unsupported
        fields are counted for `warn_about_rows`.
        """
        if self.as_served is False:
            return {}
        self._unsupported_field_counts.update(
            name for name, value in row.items() if name not in OPTION_BY_FIELD and value
        )
        try:
            fields = {name: clean_cell(name, row[name]) for name in row if name in OPTION_BY_FIELD}
            options = self._merge(fields_to_options(fields), is_request)
            if options:
                params = with_options(RequestParams(), options)
                if self.info:
                    require_known_tokens(params, self.info.vocab_size)
        except MissingExtra:
            raise
        except SpecdecError as error:
            self._first_error = self._first_error or str(error)
            self._num_invalid_rows += 1
            raise UnusableRow(INVALID_OPTIONS_REASON) from error
        return self.capped(options)

    def request_options(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options for a live API request, from the result of `read_request_fields`.

        Unlike a log's cells, the values are not cleaned up: one of the wrong type or out of range
        raises a `SpecdecError`.
        """
        stated = fields_to_options(fields)
        SamplingParams.parse(_without_unlimited(stated))
        return self.capped(self._merge(stated, is_request=True))

    def capped(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return `options` with `max_new_tokens` lowered to `longest_answer`, if it is above."""
        cap = self._max_new_tokens_cap
        if cap and options.get("max_new_tokens", 0) > cap:
            return options | {"max_new_tokens": cap}
        return options

    def _merge(self, stated: dict[str, Any], is_request: bool) -> dict[str, Any]:
        """Lay a row's `stated` options over the generation config's and the API's defaults.

        `stop_token_ids` and `ignore_eos` become `stop_tokens`. Options that the user set explicitly
        are left out of the result.
        """
        api_defaults = API_DEFAULTS if is_request or stated or self.as_served else {}
        options = _without_unlimited(api_defaults | self._config_options | stated)
        extra_stop_tokens = options.pop("stop_token_ids", [])
        if options.pop("ignore_eos", False):
            options["stop_tokens"] = list(extra_stop_tokens)
        elif extra_stop_tokens:
            options["stop_tokens"] = [*self._target_stop_tokens(), *extra_stop_tokens]
        return {name: value for name, value in options.items() if name not in self.explicit}

    def _target_stop_tokens(self) -> tuple[int, ...]:
        """Return the target's stop token ids, loaded on first use; none for an unknown target."""
        if self.info is None:
            return ()
        if self._cached_stop_tokens is None:
            self._cached_stop_tokens = stop_tokens(self.info, load_chat_files(self.info).tokenizer)
        return self._cached_stop_tokens

    def warn_about_rows(self, source: str) -> None:
        """Warn of the unsupported fields and invalid rows seen since the last call, and reset."""
        if self._unsupported_field_counts:
            counts = self._unsupported_field_counts.most_common()
            log.warning(
                "Rows of %s set %s. specdec cannot apply these, so those completions differ.",
                source,
                ", ".join(f"{name} ({count})" for name, count in counts),
            )
        if self._num_invalid_rows:
            log.warning(
                "%d rows of %s were skipped for their settings. In the first: %s",
                self._num_invalid_rows,
                source,
                self._first_error,
            )
        self._unsupported_field_counts.clear()
        self._num_invalid_rows = 0
        self._first_error = ""

    def warn_about_generation_config(self) -> None:
        """Warn of any setting in the target's generation config that specdec does not apply."""
        if self.info:
            warn_of_generation_settings(self.info)


def _without_unlimited(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop a `top_k` or `max_new_tokens` of 0 or -1, which serving engines take for no limit."""
    return {
        name: value
        for name, value in options.items()
        if not (name in ("top_k", "max_new_tokens") and type(value) is int and value in (0, -1))
    }


def _generation_config_options(info: TargetInfo) -> dict[str, Any]:
    """Return the options that vLLM takes from the target's generation config.

    vLLM takes them whatever `do_sample` is. A config that samples but states no temperature gets
    the API's default.
    """
    config = generation_config(info)
    values = {name: getattr(config, name, None) for name in GENERATION_CONFIG_OPTIONS}
    options = {name: value for name, value in values.items() if value is not None}
    samples = config.do_sample
    if samples is None:
        samples = any(name in options for name in option_names("sampler"))
    return API_DEFAULTS | options if samples else options
