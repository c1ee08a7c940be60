"""Send a head to the Hugging Face Hub, in one commit."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from specdec.errors import SpecdecError, first_line
from specdec.heads.assistant import GENERATION
from specdec.heads.base import CONFIG
from specdec.heads.io import FORMAT as HEAD_FORMAT
from specdec.publish.bundle import CARD, Bundle, require_repo_id
from specdec.publish.card import PLOT, is_unedited
from specdec.publish.records import RECIPE, REPORT
from specdec.publish.source import new_folder
from specdec.support.hub import INDEX, WEIGHTS

log = logging.getLogger(__name__)

SUPERSEDED = {RECIPE, REPORT, PLOT, GENERATION}
"""Left from an earlier head, these would describe the new one wrongly."""
HEAD_FILES = {CONFIG, WEIGHTS, CARD, *SUPERSEDED}
BOILERPLATE = (".gitattributes", CARD, "README.earlier-*.md", "LICENSE*")
"""A repository that has only these counts as empty."""


def push_head(
    head: str | Path, repo: str, *, private: bool = True, out: str | Path | None = None, **options: Any
) -> str:
    """Returns the repository's URL. `out` keeps a copy of what was sent, and `options` are fields of `Bundle`."""
    api = _signed_in(repo)
    with _staged(Bundle(head, repo, **options), out) as folder, _explained(repo):
        existing = _existing(api, repo, private)
        if existing is None:
            api.create_repo(repo, private=private, exist_ok=True)
        names = sorted(path.name for path in folder.iterdir())
        additions = [CommitOperationAdd(name, folder / name) for name in names]
        stale = sorted(_file_names(existing) & SUPERSEDED - set(names))
        api.create_commit(
            repo,
            [*additions, *_copy_of_edited_card(api, existing), *map(CommitOperationDelete, stale)],
            commit_message="Publish a draft head",
            parent_commit=existing.sha if existing else None,  # The commit fails if what was checked has changed.
        )
        if existing is not None and existing.private and not private:
            api.update_repo_settings(repo, private=False)
    log.info("Pushed %s to the %s repository %s.", ", ".join(names), "private" if private else "public", repo)
    return f"{api.endpoint}/{repo}"


def preview(head: str | Path, repo: str, *, out: str | Path | None = None, **options: Any) -> dict[str, int]:
    """The size of each file that `push_head` would send. Needs no token."""
    with _staged(Bundle(head, repo, **options), out) as folder:
        return {path.name: path.stat().st_size for path in sorted(folder.iterdir())}


def require_write_access(repo: str, private: bool = True) -> None:
    """Find out before training, without creating anything, that its head could not be pushed."""
    api = _signed_in(repo)
    with _explained(repo):
        account = api.whoami()
        if _existing(api, repo, private) is not None:
            api.auth_check(repo, write=True)
            return
    groups = [group["name"] for group in account.get("orgs", []) if group.get("roleInOrg") != "read"]
    read_only = account.get("auth", {}).get("accessToken", {}).get("role") == "read"
    if read_only or repo.partition("/")[0].lower() not in map(str.lower, [account["name"], *groups]):
        raise _forbidden(repo)


@contextmanager
def _staged(bundle: Bundle, out: str | Path | None) -> Iterator[Path]:
    with TemporaryDirectory(prefix="specdec-") as scratch:
        path = Path(scratch, "head") if out is None else Path(out).expanduser().resolve()
        with new_folder(path) as folder:
            bundle.write(folder)
        yield path


def _signed_in(repo: str) -> HfApi:
    require_repo_id(repo)
    if not (token := get_token()):
        raise SpecdecError("There is no Hub token. Run `hf auth login`, or set HF_TOKEN to a token that may write.")
    return HfApi(token=token)


def _existing(api: HfApi, repo: str, private: bool) -> ModelInfo | None:
    """Look the repository up, and refuse one in which a push would destroy or expose anything but a head."""
    try:
        found = api.model_info(repo)
    except RepositoryNotFoundError:
        return None
    if private and not found.private:
        raise SpecdecError(
            f"{repo} exists and is public, so nothing was sent. To publish there, pass --public "
            "(in a recipe, hub.private: false)."
        )
    files = {name for name in _file_names(found) if not any(fnmatch(name, pattern) for pattern in BOILERPLATE)}
    if files and not _holds_our_head(api, found):
        raise SpecdecError(
            f"{repo} holds {', '.join(sorted(files)[:3])}, which specdec did not push, so nothing was sent. "
            "Name a new or empty repository."
        )
    if found.private and not private and (others := files - HEAD_FILES):
        raise SpecdecError(
            f"{repo} is private and also holds {', '.join(sorted(others)[:3])}, which would become public, so nothing "
            "was sent. Name a new repository, or make this one public in its settings on the Hub."
        )
    return found


def _file_names(repo: ModelInfo | None) -> set[str]:
    return {file.rfilename for file in (repo.siblings if repo else None) or ()}


def _read(api: HfApi, repo: ModelInfo, name: str) -> bytes:
    return Path(api.hf_hub_download(repo.id, name, revision=repo.sha)).read_bytes()


def _holds_our_head(api: HfApi, repo: ModelInfo) -> bool:
    """Whether its model is a head that specdec pushed. Those are never sharded, so an index is another model's."""
    if CONFIG not in _file_names(repo) or INDEX in _file_names(repo):
        return False
    try:
        config = json.loads(_read(api, repo, CONFIG))
    except ValueError:
        return False
    return isinstance(config, dict) and config.get("format") == HEAD_FORMAT.name


def _copy_of_edited_card(api: HfApi, repo: ModelInfo | None) -> list[CommitOperationAdd]:
    """Keep a README that someone wrote or edited, under another name."""
    if repo is None or CARD not in _file_names(repo):
        return []
    text = _read(api, repo, CARD)
    if is_unedited(text):
        return []
    return [CommitOperationAdd(f"README.earlier-{sha256(text).hexdigest()[:8]}.md", text)]


def _forbidden(repo: str) -> SpecdecError:
    return SpecdecError(
        f"This Hub token has no permission to write to {repo}. Use a token with write access, and an owner that is "
        "you or one of your organisations."
    )


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except SpecdecError:
        raise
    except Exception as error:  # The client's transports and uploaders share no narrower class.
        cause = error if isinstance(error, HfHubHTTPError) else error.__cause__
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
        if status == 401:
            raise SpecdecError("The Hub refused the token. Run `hf auth login`, or correct HF_TOKEN.") from error
        if status == 403:
            raise _forbidden(repo) from error
        detail = " ".join(str(error).split())[:300] or first_line(error)
        raise SpecdecError(
            f"The upload to {repo} failed: {detail.rstrip('.')}. The local head is unchanged. Check the connection, "
            "then run `specdec push` again."
        ) from error
