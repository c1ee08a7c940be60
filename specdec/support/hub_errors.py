"""Tell an outage of the Hub or the network from a wrong repository name.

Reading prompts needs this too, so it imports nothing heavy.
"""

import re
from http import HTTPStatus
from pathlib import Path

from specdec.errors import SpecdecError, first_line

BROKEN_DOWNLOAD = re.compile("Consistency check failed|CAS service error|CAS Client Error")
"""Matches the messages with which the Hub's client reports a download that ended early."""


def raise_if_hub_outage(error: BaseException, name: str | Path) -> None:
    """Raise a `SpecdecError` that advises retrying, if an outage caused `error` in fetching `name`.

    An outage of the Hub or the network says nothing about whether `name` is right. The whole chain
    of causes is searched. For any other error this returns, and the caller reports it.
    """
    cause: BaseException | None = error
    while cause is not None:
        outage = _describe_outage(cause)
        if outage:
            raise SpecdecError(
                f"{outage}, so {name} could not be fetched. "
                "Run the same command again later; finished downloads are kept."
            ) from error
        cause = cause.__cause__ or cause.__context__


def _describe_outage(error: BaseException) -> str | None:
    """Describe `error` if it is a rate limit, server error or failed connection, or return None."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status == HTTPStatus.TOO_MANY_REQUESTS or (isinstance(status, int) and status >= 500):
        return f"The Hub is busy or down (status {status})"
    # The Hub's client has changed its HTTP library before, so that error class is matched by name.
    is_transport_error = any(base.__name__ == "TransportError" for base in type(error).__mro__)
    if is_transport_error or BROKEN_DOWNLOAD.search(str(error)):
        return f"The connection to the Hub failed ({first_line(error)[:200]})"
    return None
