"""The exceptions that report a user's mistake."""


class SpecdecError(ValueError):
    """An error in the user's input, with a message that names the cause and the remedy.

    The command line prints the message and exits with status 2.
    """


class MissingExtra(SpecdecError):
    """A feature needs an optional package that is not installed."""


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, to quote inside one of specdec's messages.

    A final full stop is removed. An exception without a message gives its class name.
    """
    lines = str(error).strip().splitlines()
    line = lines[0] if lines else type(error).__name__
    return line.rstrip(". ")
