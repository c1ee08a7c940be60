"""The loop that steps the engine, and between steps swaps in a head that has been promoted."""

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
"""How often the heads' symlinks are checked."""


class HeadWatch:
    """Reloads a drafter's heads when their paths resolve to new folders.

    That happens when `specdec refresh` moves its `current` symlink. `swaps` counts the reloads.
    """

    def __init__(self, drafter: DrafterSource | None) -> None:
        self.swaps = 0
        self._links: dict[int, Path] = {}
        """The path of each head, by its index among the drafter's proposers."""
        if drafter:
            head_names = {head.name for head in drafter.heads}
            for index, name in enumerate(drafter.parts):
                if name in head_names:
                    self._links[index] = Path(name).expanduser()
        self._seen_folders = {index: link.resolve() for index, link in self._links.items()}

    def update(self, engine: Engine) -> None:
        """Swap into `engine` each head whose path now resolves to another folder.

        A head that does not load gets a warning, and is not tried again until its link moves.
        """
        for index, link in self._links.items():
            folder = link.resolve()
            if folder == self._seen_folders[index]:
                continue
            self._seen_folders[index] = folder
            proposers = list(engine.proposers)
            try:
                head = find_head(folder).fitted(engine.target.info).load(engine.target)
                proposers[index] = drafter_for(head, engine.target)
            except (SpecdecError, OSError, RuntimeError) as error:
                log.warning(
                    "The head stays as it was, since %s does not load: %s",
                    folder,
                    first_line(error),
                )
                continue
            engine.replace_proposers(proposers)
            self.swaps += 1
            log.info("Drafting with %s from now on.", folder)


class Worker:
    """Steps the engine while it has requests, and sleeps while it has none."""

    def __init__(self, engine: Engine, watch: HeadWatch) -> None:
        self.engine = engine
        self.watch = watch
        self._wake_up = threading.Event()
        self._stopping = False

    def add(self, request: Request) -> None:
        """Queue a request in the engine and wake the loop, from any thread."""
        self.engine.add(request)
        self._wake_up.set()

    def stop(self) -> None:
        """Make `run` return after its current step, from any thread."""
        self._stopping = True
        self._wake_up.set()

    def run(self) -> None:
        """Step the engine and check for new heads until `stop` is called. Errors are only logged.

        Call this in the thread that loaded the model. Any other would start a second team of
        torch's threads: see `start_thread_pool`.
        """
        last_watch_time = time.monotonic()
        while not self._stopping:
            try:
                if time.monotonic() - last_watch_time > WATCH_SECONDS:
                    last_watch_time = time.monotonic()
                    self.watch.update(self.engine)
                if self.engine.idle:
                    self._wake_up.wait(WATCH_SECONDS)
                    self._wake_up.clear()
                else:
                    self.engine.step()
            except Exception as error:  # The step's requests have got the error; others go on.
                log.warning("A step failed: %s", first_line(error))
