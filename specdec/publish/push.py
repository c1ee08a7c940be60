"""Send a head to the Hugging Face Hub, in one commit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from specdec.errors import SpecdecError, first_line
from specdec.heads.config import HeadConfig
from specdec.publish.bundle import Bundle, require_repo_id
from specdec.publish.card import PLOT
from specdec.publish.engines import require_servable_name
from specdec.publish.records import RECIPE, REPORT
from specdec.publish.source import new_folder
from specdec.support.hub import INDEX

log = logging.getLogger(__name__)

SUPERSEDED = (RECIPE, REPORT, PLOT, INDEX, "model-*.safetensors")
"""Left from an earlier head, these would describe the new one wrongly, or be loaded in its place."""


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
        others = {file.rfilename for file in (existing and existing.siblings) or ()} - set(names)
        stale = sorted(name for name in others if any(fnmatch(name, pattern) for pattern in SUPERSEDED))
        additions = [CommitOperationAdd(name, folder / name) for name in names]
        api.create_commit(repo, [*additions, *map(CommitOperationDelete, stale)], commit_message="Publish a draft head")
        if existing is not None and existing.private and not private:
            api.update_repo_settings(repo, private=False)
    log.info("Pushed %s to the %s repository %s.", ", ".join(names), "private" if private else "public", repo)
    return f"{api.endpoint}/{repo}"


def preview(head: str | Path, repo: str, *, out: str | Path | None = None, **options: Any) -> dict[str, int]:
    """The size of each file that `push_head` would send. Needs no token."""
    with _staged(Bundle(head, repo, **options), out) as folder:
        return {path.name: path.stat().st_size for path in sorted(folder.iterdir())}


def require_write_access(repo: str, private: bool = True, config: HeadConfig | None = None) -> None:
    """Find out before training, without creating anything, that its head could not be pushed."""
    api = _signed_in(repo)
    if config is not None:
        require_servable_name(config, repo)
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
    try:
        found = api.model_info(repo)
    except RepositoryNotFoundError:
        return None
    if private and not found.private:
        raise SpecdecError(
            f"{repo} exists and is public, so nothing was sent. To publish there, pass --public "
            "(in a recipe, hub.private: false)."
        )
    return found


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
