"""Single files from the Hugging Face Hub. No code is fetched."""

import errno
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from prelayer.config.schema import logger

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_id(name: object) -> bool:
    """True for a string "owner/model" that cannot be meant as a path: there is no local `owner`, and no ".json"."""
    if not isinstance(name, str) or not _HUB_ID.fullmatch(name):
        return False
    return not name.lower().endswith(".json") and not os.path.lexists(name.partition("/")[0])


def fetch(repo: str, name: str, revision: str | None = None) -> Path:
    logger.info("%s is not a local path, so its %s is taken from the Hugging Face Hub", repo, name)
    try:
        return _download(repo, name, revision)
    except ImportError as error:
        raise ImportError(f"{repo} is not a local path; to read it as a hub id, install huggingface_hub") from error
    except Exception as error:  # what the client raises depends on its version and its HTTP library
        status, code = _answer(error)
        said = f"{name} ({_summary(error)})"
        if code == "GatedRepo":
            why = f"is gated on the Hugging Face Hub: ask for access on its page, and log in, to read {said}"
            raise PermissionError(errno.EACCES, why, repo) from error
        if status == 403:
            raise PermissionError(errno.EACCES, f"the Hugging Face Hub forbids reading {said}", repo) from error
        if status not in (None, 401, 404):  # 401 is its answer for a repo that does not exist
            raise OSError(errno.EIO, f"the Hugging Face Hub failed to give {said}", repo) from error
        why = f"no such file or folder, and the Hugging Face Hub gave no {name} for it ({_summary(error)})"
        if code == "RevisionNotFound":
            why = f"has no revision {revision!r} on the Hugging Face Hub"
        raise FileNotFoundError(errno.ENOENT, why, repo) from error


def is_absent(error: OSError, repo: str, name: str, revision: str | None = None) -> bool:
    """Whether `fetch` failed because the repo has no such file, as the hub says now or, offline, once said."""
    status, code = _answer(error.__cause__)
    if status is not None:
        return status == 404 and code in (None, "EntryNotFound")
    from huggingface_hub import try_to_load_from_cache

    return not isinstance(try_to_load_from_cache(repo, name, revision=revision), str | None)


def fetch_optional(repo: str, name: str) -> tuple[Path | None, str | None]:
    """The file, or None; and a warning if the hub did not say whether the model has it."""
    try:
        return fetch(repo, name), None
    except OSError as error:
        if is_absent(error, repo, name):
            return None, None
        return None, f"could not tell whether {repo} has a {name}, so none is used ({_summary(error)})"


def list_files(repo: str, revision: str | None, pattern: str) -> list[str]:
    """The repo's files that match `pattern`. If the hub cannot be asked, those that are in the cache."""
    import huggingface_hub

    try:
        files = huggingface_hub.list_repo_files(repo, **_at(revision))
    except Exception:
        try:
            folder = huggingface_hub.snapshot_download(
                repo, revision=revision, local_files_only=True, allow_patterns=[]
            )
        except OSError:
            return []
        files = [file.relative_to(folder).as_posix() for file in Path(folder).glob(pattern)]
    return [file for file in files if PurePosixPath("/", file).match(f"/{pattern}")]


def _download(repo: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repo, name, **_at(revision)))


def _at(revision: str | None) -> dict[str, Any]:
    return {} if revision is None else {"revision": revision}


def _answer(error: BaseException | None) -> tuple[int | None, str | None]:
    """The hub's HTTP status and error code, if it answered."""
    for each in (error, error and error.__cause__):
        if (response := getattr(each, "response", None)) is not None:
            return response.status_code, getattr(response, "headers", {}).get("X-Error-Code")
    return None, None


def _summary(error: Exception) -> str:
    cause = error.__cause__ or error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__


def absolute(name: str | os.PathLike[str]) -> str:
    """The same folder from any working directory. A hub id stays as it is."""
    return os.path.abspath(name) if os.path.lexists(name) else os.fspath(name)
