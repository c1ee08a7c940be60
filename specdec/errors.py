"""The error that reports a user's mistake."""


class SpecdecError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it and exits with status 2."""


class MissingExtra(SpecdecError):
    """A feature needs a package that is not installed."""


def first_line(error: BaseException) -> str:
    """The start of a library's message, to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(". ")
