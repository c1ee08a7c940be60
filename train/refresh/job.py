"""One refresh, from the logs to the decision. A kill at any point leaves `current` a whole head."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from specdec.api import Setup
from specdec.engine.failures import FAILED
from specdec.errors import SpecdecError
from specdec.heads.io import HeadSource, find_head
from specdec.prompts.reading import Reading
from specdec.report.pairing import HIGHER, LOWER, ByPrompt, change, paired_gain
from specdec.support.terminal import counted
from specdec.target.load import load_target
from specdec.target.model import Target
from specdec.train.distributed import Distributed
from specdec.train.fit.head_init import inherit
from specdec.train.guards import TO_TRAIN, explaining_compilation, explaining_memory, sole_use
from specdec.train.recipe import Recipe
from specdec.train.recipe_io import build_recipe
from specdec.train.refresh import traffic
from specdec.train.refresh.folder import RESULT, Kept, LoggedRequest, RefreshFolder, State
from specdec.train.refresh.logs import Cursor, NewTraffic, log_files
from specdec.train.refresh.page import write_page
from specdec.train.refresh.trial import Read, Trial

log = logging.getLogger(__name__)

KEPT_CURSORS = 1024
"""Of logs that have gone, since they may come back under another name."""
LOGS_END, TESTS_END, OLDER_END, READING_END, TRAINING_END = 0.05, 0.15, 0.25, 0.55, 0.93
"""As shares of the time."""
LEAST_COVERAGE = 0.95
UNDECIDED = dict.fromkeys(("accept_length_gain", "accept_length_gain_interval"))
FIXED_KEYS = ("head.", "hub.", "eval.", "target.model", "data.prompts", "data.server", "data.samples", "data.features")


class WrongFolder(SpecdecError):
    """The output folder belongs to something else, which no waiting will change."""


class _TooLittle(Exception):
    """The new traffic is not enough to learn from yet."""


class Refresh:
    """The constructor finds every mistake that it can. `overrides` are recipe keys."""

    def __init__(
        self, head: str, setup: Setup, logs: Sequence[str], reading: Reading, output: Path, overrides: Mapping[str, Any]
    ) -> None:
        self.folder, self.info, self._logs, self._reading = RefreshFolder(output), setup.info, logs, reading
        self._first = setup.drafters[0].heads[0]
        if fixed := [key for key in overrides if key.startswith(FIXED_KEYS) and key != "data.server_model"]:
            raise SpecdecError(
                f"A refresh takes {fixed[0]} from its head or its logs, or has no use for it. Remove it."
            )
        self._keys: dict[str, Any] = {"output": self.folder.scratch / "run", "target.model": self.info.name}
        self._keys["data.chat_options"] = self._first.config.specdec.chat_options
        self._head, self._overrides = head, overrides
        recipe = build_recipe(self._keys, overrides)
        self.chat = setup.chat(setup.trained_chat_options | recipe.data.chat_options)
        self.dist = Distributed(cpu=recipe.target.device == "cpu")
        self._target_keys = recipe.target
        if self.dist.world_size > 1:
            raise SpecdecError("A refresh runs in one process. Start it without accelerate launch.")
        log_files(logs)

    @cached_property
    def target(self) -> Target:
        return load_target(self.info, self._target_keys.dtype, self.dist.target_devices(self._target_keys.gpus))

    def run(self, minutes: float, keep: int) -> dict[str, Any]:
        started, folder = perf_counter(), self.folder
        deadlines = [started + 60 * minutes * end for end in (TESTS_END, OLDER_END, READING_END, TRAINING_END)]
        with sole_use(folder.path):
            state = self._begin()
            recipe = inherit(build_recipe(self._keys | {"head.init": folder.current.resolve()}, self._overrides))
            new = NewTraffic(self._logs, self._reading, state.cursors, traffic.most_new(recipe))
            exchanges = traffic.read_new(
                new.parts(), self._reading, recipe, self.info, self.chat, 60 * minutes * LOGS_END
            )
            cursors, kept = new.cursors(), folder.kept(state)
            if new.broken_lines:
                log.warning("%d lines of the logs are not whole JSON objects, and were left out.", new.broken_lines)
            tests, training = traffic.divide(exchanges, kept)
            result = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "new_requests": len(exchanges)}
            try:
                if min(len(tests), len(training)) < traffic.FEWEST_TESTS:
                    needed = 2 * traffic.FEWEST_TESTS
                    raise _TooLittle(f"There are {len(exchanges)} new requests. It takes {needed} new conversations.")
                with explaining_memory("refreshing", TO_TRAIN), explaining_compilation():
                    figures, kept = self._try_candidate(recipe, state, tests, training, kept, deadlines)
            except _TooLittle as reason:  # The cursors stay, so these requests count as new again.
                result |= {"promoted": False, "reason": str(reason), **UNDECIDED}
            else:
                result |= figures
                state = self._record(state, result, kept, cursors, recipe.output / "head")
            result["head"] = folder.current.resolve().name
            RESULT.write(folder.path / "refresh.json", result)
            write_page(state.history, folder.path / "refresh.html")
            folder.tidy(state, [*kept.replay, *kept.tests], keep)
        return result

    def _record(
        self, state: State, result: dict[str, Any], kept: Kept, cursors: list[Cursor], candidate: Path
    ) -> State:
        """Store a decision. A kill before the state is saved undoes it, and a later one only delays it."""
        folder = self.folder
        folder.keep(kept, state.generation + 1)
        promoting = folder.stage(candidate) if result["promoted"] else None
        unread = [cursor for cursor in state.cursors if cursor not in cursors][-KEPT_CURSORS:]
        changes = {
            "cursors": [*unread, *cursors],
            "history": [*state.history, result | {"head": promoting or folder.current.resolve().name}],
            "generation": state.generation + 1,
            "promoting": promoting,
        }
        folder.save(state := state.model_copy(update=changes))
        return folder.finish_promotion(state)

    def _begin(self) -> State:
        folder = self.folder
        if (state := folder.state()) is None:
            if any(not each.name.startswith(".") for each in folder.path.iterdir()):
                raise WrongFolder(f"{folder.path} holds other files. Give a new folder as --output.")
            folder.save(state := State(target=self.info.identity, first_head=self._first.digest))
        if not self.info.has_identity(state.target):
            raise WrongFolder(f"{folder.path} was begun for other weights of the target. Give a new --output.")
        own = Path(self._head).expanduser().resolve().is_relative_to(folder.path.resolve())
        if not own and self._first.digest != state.first_head:
            raise WrongFolder(f"{folder.path} was begun with another head. Name its `current`, or give a new --output.")
        if not (folder.current.exists() or state.promoting):
            folder.save(state := state.model_copy(update={"promoting": folder.stage(self._head)}))
        state = folder.finish_promotion(state)
        shutil.rmtree(folder.scratch, ignore_errors=True)
        (folder.scratch / "run").mkdir(mode=0o700, parents=True)
        return state

    def _try_candidate(
        self,
        recipe: Recipe,
        state: State,
        tests: list[LoggedRequest],
        training: list[LoggedRequest],
        kept: Kept,
        times: list[float],
    ) -> tuple[dict[str, Any], Kept]:
        current, seed = self._found(self.folder.current), recipe.data.seed + (state.generation << 32)
        trial, fewest = Trial(recipe, self.dist, self.target, current.config.taps, seed), traffic.FEWEST_TESTS
        newest, older = trial.read(tests, times[0], 2 * fewest), trial.read(kept.tests, times[1], 2 * fewest)
        reads = trial.read(traffic.with_replay(training, kept.replay, seed), times[2], fewest)
        log.info("Training on %d answers; testing on %d new and %d older ones.", len(reads), len(newest), len(older))
        if trial.failures:
            log.warning("Skipped %s %s.", counted(len(trial.failures), "request"), FAILED)
        if not (reads and newest):
            raise _TooLittle("The new answers end at their first token, or fail, so there is nothing to learn yet.")
        before = trial.rounds(current, newest), trial.rounds(current, older)
        candidate = self._found(trial.train(reads, max(times[3] - perf_counter(), (times[3] - times[2]) / 2)))
        after = trial.rounds(candidate, newest), trial.rounds(candidate, older)
        gain, on_older = map(paired_gain, after, before)
        better, worse = (change(each.accept_length_gain_interval) for each in (gain, on_older))
        figures = {
            "promoted": better == HIGHER and worse != LOWER,
            "reason": f"The candidate's accept length is {better} on the newest conversations"
            + (f", and {worse} on older ones." if older else "."),
            **{"draft_tokens": recipe.train.depth, "trained_answers": len(reads), **gain._asdict()},
            **{"accept_length": _length(before[0]), "candidate_accept_length": _length(after[0])},
            "failed_requests": len(trial.failures),
            "older_traffic": on_older._asdict() if older else None,
            "vocabulary_coverage": self._coverage(current, newest + reads),
        }
        tested, trained = ([each.exchange for each in own] for own in (newest, reads))
        return figures, traffic.kept_after(kept, tested, trained, seed)

    def _found(self, folder: Path) -> HeadSource:
        return find_head(folder.resolve()).fitted(self.info)

    def _coverage(self, source: HeadSource, reads: Sequence[Read]) -> float:
        tokens = torch.cat([each.exchange.sample.tokens[each.exchange.sample.loss_mask] for each in reads])
        share = float(torch.isin(tokens, source.load(self.target).target_ids().cpu()).float().mean())
        if share < LEAST_COVERAGE:
            log.warning(
                "The draft vocabulary holds only %.0f%% of this traffic's tokens, and a refresh cannot change it. "
                "Train a new head on these logs.",
                100 * share,
            )
        return share


def _length(rounds: ByPrompt) -> float:
    return 1 + sum(accepted for _, accepted in rounds.values()) / sum(count for count, _ in rounds.values())
