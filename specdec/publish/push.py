"""Upload a head to the Hugging Face Hub in one commit."""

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
from specdec.publish.source import creating_folder
from specdec.support.hub import INDEX, WEIGHTS

log = logging.getLogger(__name__)

OPTIONAL_FILES = {RECIPE, REPORT, PLOT, GENERATION}
"""The files that not every head has. Left by an earlier push, they would misdescribe a new head."""
HEAD_FILES = {CONFIG, WEIGHTS, CARD, *OPTIONAL_FILES}
BOILERPLATE = (".gitattributes", CARD, "README.earlier-*.md", "LICENSE*")
"""A repository that has only files that match these patterns counts as empty."""


def push_head(
    head: str | Path,
    repo: str,
    *,
    private: bool = True,
    out: str | Path | None = None,
    **options: Any,
) -> str:
    """Upload `head` with its model card to the Hub repository `repo`, and return the URL.

    The repository is created if it does not exist. `out` is a folder in which to keep a copy of
    the uploaded files, and `options` are fields of `Bundle`.
    """
    api = _authenticated_api(repo)
    with _writing_bundle(Bundle(head, repo, **options), out) as folder, _explaining_errors(repo):
        existing = _check_destination(api, repo, private)
        if existing is None:
            api.create_repo(repo, private=private, exist_ok=True)
        names = sorted(path.name for path in folder.iterdir())
        additions = [CommitOperationAdd(name, folder / name) for name in names]
        stale_names = (_file_names(existing) & OPTIONAL_FILES) - set(names)
        deletions = [CommitOperationDelete(name) for name in sorted(stale_names)]
        api.create_commit(
            repo,
            [*additions, *_back_up_edited_card(api, existing), *deletions],
            commit_message="Publish a draft head",
            # This makes the commit fail if the repository has changed since it was checked.
            parent_commit=existing.sha if existing else None,
        )
        if existing is not None and existing.private and not private:
            api.update_repo_settings(repo, private=False)
    visibility = "private" if private else "public"
    log.info("Pushed %s to the %s repository %s.", ", ".join(names), visibility, repo)
    return f"{api.endpoint}/{repo}"


def preview(
    head: str | Path, repo: str, *, out: str | Path | None = None, **options: Any
) -> dict[str, int]:
    """Return the size in bytes of each file that `push_head` would upload, by its name.

    This needs no token, and uploads nothing. `out` is a folder in which to keep the files.
    """
    with _writing_bundle(Bundle(head, repo, **options), out) as folder:
        return {path.name: path.stat().st_size for path in sorted(folder.iterdir())}


def require_write_access(repo: str, private: bool = True) -> None:
    """Raise a `SpecdecError` if a push to `repo` would be rejected. This creates nothing.

    It lets a run find that out before it trains.
    """
    api = _authenticated_api(repo)
    with _explaining_errors(repo):
        account = api.whoami()
        if _check_destination(api, repo, private) is not None:
            api.auth_check(repo, write=True)
            return
    organizations = [org for org in account.get("orgs", []) if org.get("roleInOrg") != "read"]
    writable_owners = [owner["name"].lower() for owner in (account, *organizations)]
    is_read_only = account.get("auth", {}).get("accessToken", {}).get("role") == "read"
    if is_read_only or repo.partition("/")[0].lower() not in writable_owners:
        raise _permission_error(repo)


@contextmanager
def _writing_bundle(bundle: Bundle, out: str | Path | None) -> Iterator[Path]:
    """Write `bundle` to `out`, or else to a temporary folder, and yield that folder."""
    with TemporaryDirectory(prefix="specdec-") as scratch:
        path = Path(scratch, "head") if out is None else Path(out).expanduser().resolve()
        with creating_folder(path) as folder:
            bundle.write(folder)
        yield path


def _authenticated_api(repo: str) -> HfApi:
    """Return a Hub client with the user's token, after checking that `repo` is a valid id."""
    require_repo_id(repo)
    token = get_token()
    if not token:
        raise SpecdecError(
            "There is no Hub token. Run `hf auth login`, or set HF_TOKEN to a token that may write."
        )
    return HfApi(token=token)


def _check_destination(api: HfApi, repo: str, private: bool) -> ModelInfo | None:
    """Return the repository's current state, or None if it does not exist.

    Raises a `SpecdecError` if a push would overwrite something other than a head, put a private
    head in a public repository, or make other files public.
    """
    try:
        existing = api.model_info(repo)
    except RepositoryNotFoundError:
        return None
    if private and not existing.private:
        raise SpecdecError(
            f"{repo} exists and is public, so nothing was sent. To publish there, pass --public "
            "(in a recipe, hub.private: false)."
        )
    files = {name for name in _file_names(existing) if not _is_boilerplate(name)}
    if files and not _holds_specdec_head(api, existing):
        raise SpecdecError(
            f"{repo} holds {', '.join(sorted(files)[:3])}, which specdec did not push, so nothing "
            "was sent. Name a new or empty repository."
        )
    other_files = files - HEAD_FILES
    if existing.private and not private and other_files:
        raise SpecdecError(
            f"{repo} is private and also holds {', '.join(sorted(other_files)[:3])}, which would "
            "become public, so nothing was sent. Name a new repository, or make this one public in "
            "its settings on the Hub."
        )
    return existing


def _is_boilerplate(filename: str) -> bool:
    """Return whether a file is one that an otherwise empty repository may have, as a LICENSE."""
    return any(fnmatch(filename, pattern) for pattern in BOILERPLATE)


def _file_names(repo: ModelInfo | None) -> set[str]:
    """Return the paths of a repository's files, or none if it does not exist."""
    if repo is None:
        return set()
    return {file.rfilename for file in repo.siblings or ()}


def _download(api: HfApi, repo: ModelInfo, filename: str) -> bytes:
    """Return the contents of a repository's file, at the commit that `repo` describes."""
    return Path(api.hf_hub_download(repo.id, filename, revision=repo.sha)).read_bytes()


def _holds_specdec_head(api: HfApi, repo: ModelInfo) -> bool:
    """Return whether the model in a repository is a head that specdec pushed."""
    names = _file_names(repo)
    # Those heads are never sharded, so an index of shards belongs to another model.
    if CONFIG not in names or INDEX in names:
        return False
    try:
        config = json.loads(_download(api, repo, CONFIG))
    except ValueError:
        return False
    return isinstance(config, dict) and config.get("format") == HEAD_FORMAT.name


def _back_up_edited_card(api: HfApi, repo: ModelInfo | None) -> list[CommitOperationAdd]:
    """Return the operation that keeps a hand-edited README under another name, if there is one."""
    if repo is None or CARD not in _file_names(repo):
        return []
    text = _download(api, repo, CARD)
    if is_unedited(text):
        return []
    return [CommitOperationAdd(f"README.earlier-{sha256(text).hexdigest()[:8]}.md", text)]


def _permission_error(repo: str) -> SpecdecError:
    """Return the error for a token that may not write to `repo`."""
    return SpecdecError(
        f"This Hub token has no permission to write to {repo}. Use a token with write access, and "
        "an owner that is you or one of your organisations."
    )


@contextmanager
def _explaining_errors(repo: str) -> Iterator[None]:
    """Convert any error of the Hub client in the block to a `SpecdecError` with a remedy."""
    try:
        yield
    except SpecdecError:
        raise
    except Exception as error:  # The client's transports and uploaders share no narrower class.
        cause = error if isinstance(error, HfHubHTTPError) else error.__cause__
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
        if status == 401:
            raise SpecdecError(
                "The Hub refused the token. Run `hf auth login`, or correct HF_TOKEN."
            ) from error
        if status == 403:
            raise _permission_error(repo) from error
        detail = " ".join(str(error).split())[:300] or first_line(error)
        raise SpecdecError(
            f"The upload to {repo} failed: {detail.rstrip('.')}. The local head is unchanged. "
            "Check the connection, then run `specdec push` again."
        ) from error
