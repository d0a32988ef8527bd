"""Single files from the Hugging Face Hub. No code is fetched."""

import errno
import os
import re
from pathlib import Path

from prelayer.config.schema import logger

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_id(name: object) -> bool:
    """True for a string "owner/model" that cannot be meant as a path: there is no local `owner`, and no ".json"."""
    if not isinstance(name, str) or not _HUB_ID.fullmatch(name):
        return False
    return not name.lower().endswith(".json") and not os.path.lexists(name.partition("/")[0])


def fetch(repo: str, name: str) -> Path:
    logger.info("%s is not a local path, so its %s is taken from the Hugging Face Hub", repo, name)
    try:
        return _download(repo, name)
    except ImportError as error:
        raise ImportError(f"{repo} is not a local path; to read it as a hub id, install huggingface_hub") from error
    except Exception as error:  # what the client raises depends on its version and its HTTP library
        why = f"no such file or folder, and the Hugging Face Hub gave no {name} for it ({_summary(error)})"
        raise FileNotFoundError(errno.ENOENT, why, repo) from error


def fetch_optional(repo: str, name: str) -> tuple[Path | None, str | None]:
    """The file, or None; and a warning if the hub did not say whether the model has it."""
    try:
        return _download(repo, name), None
    except Exception as error:
        statuses = [getattr(getattr(e, "response", None), "status_code", None) for e in (error, error.__cause__)]
        if 404 in statuses:
            return None, None
        return None, f"could not tell whether {repo} has a {name}, so none is used ({_summary(error)})"


def _download(repo: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repo, name))


def _summary(error: Exception) -> str:
    cause = error.__cause__ or error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
