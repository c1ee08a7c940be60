"""Addresses as they may be shown or stored."""

import ipaddress
import re


def without_secrets(url: str) -> str:
    """Drop the user, the password and the query. It takes malformed addresses too, since errors show those."""
    return re.sub(r"^(\w+://)?.*@", r"\1", url, flags=re.DOTALL).partition("?")[0]


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
