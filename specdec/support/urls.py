"""Remove credentials from URLs, and recognise loopback hosts."""

import ipaddress
import re


def without_secrets(url: str) -> str:
    """Return `url` without its user name, password and query, so that it can be shown or stored.

    It accepts malformed URLs too, since error messages show those.
    """
    without_credentials = re.sub(r"^(\w+://)?.*@", r"\1", url, flags=re.DOTALL)
    return without_credentials.partition("?")[0]


def is_loopback(host: str | None) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address. No name is resolved."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
