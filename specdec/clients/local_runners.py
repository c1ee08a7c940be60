"""Former names of what is now in `specdec.clients.timed`, until their importers have moved."""

from specdec.clients.timed import Server


def open_server(url: str, model: str | None, plain: bool = False) -> Server:
    return Server(url, model, drafting=not plain)
