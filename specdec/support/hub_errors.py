"""Tell a failure of the Hub from a wrong name. Reading prompts needs this too, so it imports nothing heavy."""

import re
from pathlib import Path

from specdec.errors import SpecdecError, first_line

BROKEN = re.compile("Consistency check failed|CAS service error|CAS Client Error")
"""How the Hub's client words a download that ended early."""


def require_hub_up(error: BaseException, name: str | Path) -> None:
    """Raise a `SpecdecError` if `error` comes from the Hub or the network, and so says nothing about `name`.

    The Hub's client has changed its HTTP library before, so that library's errors are known by their names.
    """
    cause: BaseException | None = error
    while cause is not None:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status == 429 or (isinstance(status, int) and status >= 500):
            fault = f"The Hub is busy or down (status {status})"
        elif "TransportError" in (kind.__name__ for kind in type(cause).__mro__) or BROKEN.search(str(cause)):
            fault = f"The connection to the Hub failed ({first_line(cause)[:200]})"
        else:
            cause = cause.__cause__ or cause.__context__
            continue
        raise SpecdecError(
            f"{fault}, so {name} could not be fetched. Run the same command again later; finished downloads are kept."
        ) from error
