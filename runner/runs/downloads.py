"""Downloads one file from the Hub, shows the progress, and names the true cause of a failure."""

import logging
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download
from huggingface_hub.utils import httpx
from tqdm import tqdm

from runner.errors import RunFailed, RunnerError, UserError, first_line
from runner.system.console import log, screen

_SECONDS_BETWEEN_LINES = 15
_TRY_AGAIN = "Run the same command later; finished files are kept"


def _progress_class(title: str, enabled: bool) -> Any:
    """Returns the tqdm subclass with which huggingface_hub reports one download."""
    on_terminal = sys.stderr.isatty() and screen.level <= logging.INFO

    class Progress(tqdm):
        """Shows a download as a bar on a terminal, and otherwise as an occasional log line."""

        def __init__(self, total: int | None = None, initial: int = 0, **unused: Any) -> None:
            pace = {} if on_terminal else {"mininterval": _SECONDS_BETWEEN_LINES, "ncols": 0}
            super().__init__(
                desc=title, total=total, initial=initial, unit="B", unit_scale=True,
                disable=not enabled, leave=on_terminal, **pace,
            )  # fmt: skip

        def display(self, msg: str | None = None, pos: int | None = None) -> Any:
            if on_terminal:
                return super().display(msg, pos)
            log.info(str(self))
            return None

        def update_transfer(self, *unused: Any, **more: Any) -> None:
            """Ignores Xet's count of compressed bytes, which would otherwise get a second bar."""

        set_transfer_postfix_str = update_transfer

    return Progress


def _causes(error: BaseException | None) -> list[BaseException]:
    """Returns the error, followed by the chain of errors that led to it."""
    return [error, *_causes(error.__cause__ or error.__context__)] if error else []


def _http_status(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def explain(repo_id: str, error: BaseException) -> RunnerError | None:
    """Returns an error for the user if the Hub or the network caused `error`, and else None."""
    for cause in _causes(error):
        status = _http_status(cause)
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return UserError(f"{repo_id} is not on disk, and HF_HUB_OFFLINE forbids a download")
        if isinstance(cause, errors.GatedRepoError):
            return UserError(f"{repo_id} is gated; accept its terms, then `hf auth login`")
        if isinstance(cause, errors.RevisionNotFoundError):
            return UserError(f"{repo_id} has no such revision on the Hub")
        if isinstance(cause, errors.RepositoryNotFoundError):
            return UserError(
                f"{repo_id} was not found, on disk or on the Hub. Check the name; "
                "a private repository needs `hf auth login`"
            )
        if status in (401, 403):
            return UserError(f"the Hub denies access to {repo_id} ({status}); see `hf auth login`")
        if status == 429:
            return RunFailed(
                f"the Hub's rate limit (429) stopped the download of {repo_id}. {_TRY_AGAIN}, "
                "and `hf auth login` raises the limit"
            )
        if status >= 500:
            return RunFailed(f"the Hub is unavailable ({status}) for {repo_id}. {_TRY_AGAIN}")
        if isinstance(cause, httpx.TransportError):
            return RunFailed(
                f"{repo_id} is not on disk, and the connection to {constants.ENDPOINT} failed "
                f"({first_line(cause)}). Is this machine offline? {_TRY_AGAIN}"
            )
    return None


def download(
    repo_id: str,
    name: str,
    revision: str | None,
    repo_type: str = "model",
    show_progress: bool = False,
) -> Path | None:
    """Downloads a file into the cache and returns its path, or None if the repository lacks it."""
    progress = _progress_class(f"Downloading {name} of {repo_id}", show_progress)
    try:
        options = {"repo_type": repo_type, "revision": revision, "tqdm_class": progress}
        return Path(hf_hub_download(repo_id, name, **options))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError as error:
        raise UserError(first_line(error).rstrip(".")) from None
    except Exception as error:  # The network, Xet and the disk each raise their own exceptions.
        if explained := explain(repo_id, error):
            raise explained from error
        if 404 in map(_http_status, _causes(error)):  # A mirror's 404 may not say what is missing.
            return None
        raise RunFailed(f"downloading {name} of {repo_id} failed: {first_line(error)}") from error
