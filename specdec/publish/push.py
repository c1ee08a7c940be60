"""Upload a head to the Hugging Face Hub in one commit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from specdec.errors import SpecdecError, first_line
from specdec.publish.bundle import Bundle, file_names
from specdec.publish.destination import Destination
from specdec.publish.location import Location, location_in_target, propose_location, require_repo_id
from specdec.publish.source import creating_folder

log = logging.getLogger(__name__)

YOUR_NAME = "YOUR_NAME"
"""The owner of a proposed repository in a preview, which does not ask the Hub who the user is."""


class Preview(NamedTuple):
    """What a push would do: where it would upload, and each file's size in bytes by its name."""

    location: Location
    sizes: dict[str, int]


def push_head(
    head: str | Path,
    repo: str | None = None,
    *,
    private: bool = True,
    into_target: bool = False,
    out: str | Path | None = None,
    **options: Any,
) -> str:
    """Upload `head` with its model card to the Hub repository `repo`, and return the URL.

    The repository is created if need be, by default as OWNER/TARGET-speculator.KIND. `into_target`
    uploads to the subfolder KIND of the target's repository instead. `out` is a folder in which to
    keep a copy of the uploaded files, and `options` are fields of `Bundle`.
    """
    api = _authenticated_api(repo)
    bundle = Bundle(head, target_repo=repo if into_target else None, **options)
    bundle.check_ancestors(private)
    is_proposed = repo is None and not into_target
    with _explaining_errors(repo or "the Hub"):
        owner = api.whoami()["name"] if is_proposed else YOUR_NAME
    location = _locate(bundle, repo, owner, into_target)

    # Writing the bundle can take minutes, so the destination is checked before and after.
    with _explaining_errors(location.repo):
        _check_destination(api, location, private, is_proposed)
    with _writing_bundle(bundle, location, out) as folder, _explaining_errors(location.repo):
        names = file_names(folder)
        _commit(_check_destination(api, location, private, is_proposed), folder, private)
    visibility = "private" if private else "public"
    log.info("Pushed %s to the %s repository %s.", ", ".join(names), visibility, location.name)
    if location.subfolder:
        return f"{api.endpoint}/{location.repo}/tree/main/{location.subfolder}"
    _offer_target_repo(bundle, location)
    return f"{api.endpoint}/{location.repo}"


def preview(
    head: str | Path,
    repo: str | None = None,
    *,
    private: bool = True,
    into_target: bool = False,
    out: str | Path | None = None,
    **options: Any,
) -> Preview:
    """Return where `push_head` would upload `head`, and which files.

    This needs no token, and uploads nothing. `out` is a folder in which to keep the files.
    """
    if repo is not None:
        require_repo_id(repo)
    bundle = Bundle(head, target_repo=repo if into_target else None, **options)
    bundle.check_ancestors(private)
    location = _locate(bundle, repo, YOUR_NAME, into_target)
    with _writing_bundle(bundle, location, out) as folder:
        sizes = {name: (folder / name).stat().st_size for name in file_names(folder)}
    return Preview(location, sizes)


def require_write_access(repo: str, private: bool = True) -> None:
    """Raise a `SpecdecError` if a push to `repo` would be rejected. This creates nothing.

    It lets a run find that out before it trains.
    """
    api = _authenticated_api(repo)
    with _explaining_errors(repo):
        account = api.whoami()
        if Destination.check(api, Location(repo), private).repo is not None:
            api.auth_check(repo, write=True)
            return
    organizations = [org for org in account.get("orgs", []) if org.get("roleInOrg") != "read"]
    writable_owners = [owner["name"].lower() for owner in (account, *organizations)]
    is_read_only = account.get("auth", {}).get("accessToken", {}).get("role") == "read"
    if is_read_only or repo.partition("/")[0].lower() not in writable_owners:
        raise _permission_error(repo)


def _locate(bundle: Bundle, repo: str | None, owner: str, into_target: bool) -> Location:
    """Return where the head goes: into its target, into `repo`, or into a repository of `owner`."""
    if into_target:
        return location_in_target(repo, bundle.provenance)
    if repo is not None:
        return Location(repo)
    location = propose_location(owner, bundle.provenance)
    require_repo_id(location.repo)
    return location


def _check_destination(
    api: HfApi, location: Location, private: bool, is_proposed: bool
) -> Destination:
    """Check `location` as `Destination` does. One that the user did not name must hold no head."""
    destination = Destination.check(api, location, private)
    if is_proposed and destination.head_files:
        raise SpecdecError(
            f"{location.repo} already holds a head, so nothing was sent. Name that repository to "
            "replace it, or name another."
        )
    return destination


def _commit(destination: Destination, folder: Path, private: bool) -> None:
    """Replace the head at `destination` with the files in `folder`, in one commit."""
    api = destination.api
    repo = destination.location.repo
    prefix = destination.location.prefix
    existing = destination.repo
    names = file_names(folder)
    destination.require_room_for(names)
    if existing is None:
        api.create_repo(repo, private=private, exist_ok=True)
    additions = [CommitOperationAdd(prefix + name, folder / name) for name in names]
    # An earlier head's other files would misdescribe this one, or be run in its place.
    stale_names = sorted(destination.head_files.difference(names))
    deletions = [CommitOperationDelete(prefix + name) for name in stale_names]
    api.create_commit(
        repo,
        [*additions, *destination.back_up_edited_card(), *deletions],
        commit_message="Publish a draft head",
        # This makes the commit fail if the repository has changed since it was checked.
        parent_commit=existing.sha if existing else None,
    )
    if existing is not None and existing.private and not private:
        api.update_repo_settings(repo, private=False)


def _offer_target_repo(bundle: Bundle, location: Location) -> None:
    """Mention `--into-target` if the target's repository has the same owner as the head's."""
    provenance = bundle.provenance
    owner = location.repo.partition("/")[0].lower()
    if provenance.adapter_digest or not (provenance.target or "").lower().startswith(f"{owner}/"):
        return
    log.info(
        "A push with --into-target would also put the head in %s, where vLLM and specdec look for "
        "one, and leave the target's own files as they are.",
        location_in_target(None, provenance).name,
    )


@contextmanager
def _writing_bundle(bundle: Bundle, location: Location, out: str | Path | None) -> Iterator[Path]:
    """Write `bundle` to `out`, or else to a temporary folder, and yield that folder."""
    with TemporaryDirectory(prefix="specdec-") as scratch:
        path = Path(scratch, "head") if out is None else Path(out).expanduser().resolve()
        with creating_folder(path) as folder:
            bundle.write(folder, location)
        yield path


def _authenticated_api(repo: str | None) -> HfApi:
    """Return a Hub client with the user's token, after checking that any `repo` is a valid id."""
    if repo is not None:
        require_repo_id(repo)
    token = get_token()
    if not token:
        raise SpecdecError(
            "There is no Hub token. Run `hf auth login`, or set HF_TOKEN to a token that may write."
        )
    return HfApi(token=token)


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
