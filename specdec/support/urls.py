"""Addresses as they may be shown or stored."""

import re


def without_secrets(url: str) -> str:
    """Drop the user, the password and the query. It takes malformed addresses too, since errors show those."""
    return re.sub(r"^(\w+://)?.*@", r"\1", url, flags=re.DOTALL).partition("?")[0]
