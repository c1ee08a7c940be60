"""The cache folder's place, and the colour of streamed text."""

import sys
from pathlib import Path

import pytest

from specdec.support.terminal import show_pieces
from specdec.support.user_cache import cache_folder

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="other systems have other cache folders")


def set_only(monkeypatch, names, values):
    for name in names:
        monkeypatch.delenv(name, raising=False)
    for name, value in values.items():
        monkeypatch.setenv(name, value)


@linux_only
@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"HOME": "/home/me"}, "/home/me/.cache/specdec"),
        ({"HOME": "/home/me", "XDG_CACHE_HOME": "/fast"}, "/fast/specdec"),
        ({"XDG_CACHE_HOME": "/fast", "SPECDEC_CACHE": "/mine"}, "/mine"),
    ],
)
def test_the_cache_folder_follows_the_documented_variables(monkeypatch, variables, folder):
    set_only(monkeypatch, ("XDG_CACHE_HOME", "SPECDEC_CACHE"), variables)
    assert cache_folder() == Path(folder)


@linux_only
def test_a_user_without_a_home_still_has_a_cache_folder(monkeypatch):
    set_only(monkeypatch, ("HOME", "XDG_CACHE_HOME", "SPECDEC_CACHE"), {})
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert cache_folder().parts[-2:] == (".cache", "specdec")


@pytest.mark.parametrize(
    ("is_terminal", "variables", "coloured"),
    [
        (False, {}, False),
        (True, {}, True),
        (False, {"FORCE_COLOR": "1"}, True),
        (True, {"NO_COLOR": "1"}, False),
        (True, {"TERM": "dumb"}, False),
    ],
)
def test_drafted_text_is_green_only_where_colour_is_wanted(monkeypatch, capsys, is_terminal, variables, coloured):
    set_only(monkeypatch, ("FORCE_COLOR", "NO_COLOR", "TERM"), variables)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    show_pieces([("a\t", False), ("b\x1b", True)], last=True)
    assert capsys.readouterr().out == ("a\t\x1b[32mb\\x1b\x1b[0m\n" if coloured else "a\tb\\x1b\n")
