"""Find which request made a shared step fail, so that the others can go on."""

from collections.abc import Collection

from specdec.engine.requests import Request


class Recovery:
    """Tracks the requests of a failed step, the suspects, while the engine retries them one by one.

    A request that fails alone is the cause. If none does, and they fail together once more, then
    the batch is the cause, as when it runs out of memory, and they all fail.
    """

    def __init__(self) -> None:
        self._rounds_at_failure: dict[Request, int] = {}
        """The suspects, with how many rounds each had completed."""
        self._unexplained: set[Request] = set()
        """The unfinished requests of a failure whose cause has not been found."""

    @property
    def active(self) -> bool:
        """Whether suspects remain, so that requests must run one at a time."""
        return bool(self._rounds_at_failure)

    def is_suspect(self, request: Request) -> bool:
        """Return whether the request was in a failed step and has yet to complete a round alone."""
        return request in self._rounds_at_failure

    def blame(self, batch: Collection[Request]) -> Collection[Request]:
        """Return the requests of a failed step that must fail.

        That is all of `batch` if it is a single request or has failed before. Otherwise it is none,
        and they all become suspects.
        """
        if len(batch) == 1 or not self._unexplained.isdisjoint(batch):
            self._unexplained.clear()
            return batch
        self._unexplained.update(batch)
        self._rounds_at_failure = {request: len(request.output.rounds) for request in batch}
        return ()

    def try_clear(self, request: Request) -> bool:
        """Clear a suspect if it has completed a round since the failure; return whether it has."""
        if len(request.output.rounds) == self._rounds_at_failure[request]:
            return False
        del self._rounds_at_failure[request]
        return True

    def forget(self, request: Request) -> None:
        """Stop tracking a request that has finished or been aborted."""
        self._rounds_at_failure.pop(request, None)
        self._unexplained.discard(request)
