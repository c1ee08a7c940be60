"""The loop that steps the engine, and between steps takes up a head that has been promoted."""

import logging
import threading
import time
from pathlib import Path

from specdec.drafters.load import DrafterSource, drafter_for
from specdec.engine.engine import Engine
from specdec.engine.requests import Request
from specdec.errors import SpecdecError, first_line
from specdec.heads.io import find_head

log = logging.getLogger(__name__)

WATCH_SECONDS = 1.0


class HeadWatch:
    """Follows each head that is named by a link, as `specdec refresh` moves its `current`."""

    def __init__(self, drafter: DrafterSource | None) -> None:
        heads = {head.name for head in drafter.heads} if drafter else set()
        parts = enumerate(drafter.parts if drafter else ())
        self._links = {number: Path(name).expanduser() for number, name in parts if name in heads}
        self._folders = {number: link.resolve() for number, link in self._links.items()}
        self.swaps = 0

    def update(self, engine: Engine) -> None:
        for number, link in self._links.items():
            if (folder := link.resolve()) == self._folders[number]:
                continue
            self._folders[number], parts = folder, list(engine.parts)
            try:
                parts[number] = drafter_for(
                    find_head(folder).fitted(engine.target.info).load(engine.target), engine.target
                )
            except (SpecdecError, OSError, RuntimeError) as error:
                log.warning("The head stays as it was, since %s does not load: %s", folder, first_line(error))
                continue
            engine.replace_parts(parts)
            self.swaps += 1
            log.info("Drafting with %s from now on.", folder)


class Worker:
    """Call `run` in the thread that loaded the model, so that torch's threads are not doubled: see `side_threads`."""

    def __init__(self, engine: Engine, watch: HeadWatch) -> None:
        self.engine, self.watch, self._wake, self._stopping = engine, watch, threading.Event(), False

    def add(self, request: Request) -> None:
        self.engine.add(request)
        self._wake.set()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def run(self) -> None:
        watched = time.monotonic()
        while not self._stopping:
            try:
                if time.monotonic() - watched > WATCH_SECONDS:
                    watched = time.monotonic()
                    self.watch.update(self.engine)
                if self.engine.idle:
                    self._wake.wait(WATCH_SECONDS)
                    self._wake.clear()
                else:
                    self.engine.step()
            except Exception as error:  # A step's requests have got its error, and the others go on.
                log.warning("A step failed: %s", first_line(error))
