"""The HTTP connection to a serving engine: its address, its key, and errors that a user can act on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from specdec.errors import SpecdecError, first_line

KEY_VARIABLE = "OPENAI_API_KEY"
CONNECT_SECONDS = 10


class Connection:
    """`seconds` is how long a reply may take. Call `close` when done."""

    def __init__(self, url: str, seconds: float) -> None:
        try:
            address = httpx.URL(url.rstrip("/").removesuffix("/v1"))
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise SpecdecError(f"The server '{url}' is not a URL. Write it as http://HOST:PORT.")
        self.url = str(address.copy_with(userinfo=b""))
        """The address without its password, for messages and reports."""
        key = os.environ.get(KEY_VARIABLE, "").strip()
        self.http = httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(seconds, connect=CONNECT_SECONDS),
            # Each request gets a connection of its own, because the engines drop idle ones unannounced.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def close(self) -> None:
        self.http.close()

    def get(self, path: str) -> httpx.Response:
        return self.http.get(path).raise_for_status()

    def models(self) -> dict[str, dict[str, Any]]:
        """The card of each served model, by its name."""
        with self.explaining_errors(expected="list of models"):
            return {card["id"]: card for card in self.get("v1/models").json()["data"]}

    @contextmanager
    def explaining_errors(
        self, expected: str, remedy: str = "Check the server's log, and that the prompts fit its context."
    ) -> Iterator[None]:
        """Turn a failed request, or a reply that lacks what is `expected`, into a `SpecdecError`."""
        try:
            yield
        except httpx.HTTPStatusError as error:
            status, path = error.response.status_code, error.request.url.path
            remedy = f"Set {KEY_VARIABLE} to its key." if status in (401, 403) else remedy
            said = " ".join(error.response.text.split())[:300]
            raise SpecdecError(f"{self.url} answered {path} with status {status}: {said}. {remedy}") from error
        except httpx.HTTPError as error:
            raise SpecdecError(
                f"The connection to {self.url} failed: {first_line(error)}. Check the URL, and that the server is up."
            ) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise SpecdecError(
                f"The reply of {self.url} lacks the {expected} ({first_line(error)}). Check the server's log, and "
                "use a recent version, with no proxy that drops fields."
            ) from error
