"""One file from the Hub, with progress, and with the true cause when that fails."""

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
_AGAIN = "Run the same command later; finished files are kept"


def _progress(title: str, shown: bool) -> Any:
    on_terminal = sys.stderr.isatty() and screen.level <= logging.INFO

    class Progress(tqdm):
        """A bar on a terminal, and a line now and then in a log."""

        def __init__(self, total: int | None = None, initial: int = 0, **unused: Any) -> None:
            pace = {} if on_terminal else {"mininterval": _SECONDS_BETWEEN_LINES, "ncols": 0}
            super().__init__(
                desc=title, total=total, initial=initial, unit="B", unit_scale=True,
                disable=not shown, leave=on_terminal, **pace,
            )  # fmt: skip

        def display(self, msg: str | None = None, pos: int | None = None) -> Any:
            return super().display(msg, pos) if on_terminal else log.info(str(self))

        def update_transfer(self, *unused: Any, **more: Any) -> None:
            """Xet also reports the compressed bytes; having this spares them a second bar."""

        set_transfer_postfix_str = update_transfer

    return Progress


def _causes(error: BaseException | None) -> list[BaseException]:
    return [error, *_causes(error.__cause__ or error.__context__)] if error else []


def _status(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def explain(repo_id: str, error: BaseException) -> RunnerError | None:
    """What the Hub or the network did, if that is behind a library's `error`."""
    for cause in _causes(error):
        status = _status(cause)
        rules = [
            (isinstance(cause, errors.OfflineModeIsEnabled), UserError,
             f"{repo_id} is not on disk, and HF_HUB_OFFLINE forbids a download"),
            (isinstance(cause, errors.GatedRepoError), UserError,
             f"{repo_id} is gated; accept its terms, then `hf auth login`"),
            (isinstance(cause, errors.RevisionNotFoundError), UserError,
             f"{repo_id} has no such revision on the Hub"),
            (isinstance(cause, errors.RepositoryNotFoundError), UserError,
             f"{repo_id} was not found, on disk or on the Hub. Check the name; "
             "a private repository needs `hf auth login`"),
            (status in (401, 403), UserError,
             f"the Hub denies access to {repo_id} ({status}); see `hf auth login`"),
            (status == 429, RunFailed,
             f"the Hub's rate limit (429) stopped the download of {repo_id}. {_AGAIN}, "
             "and `hf auth login` raises the limit"),
            (status >= 500, RunFailed,
             f"the Hub is unavailable ({status}) for {repo_id}. {_AGAIN}"),
            (isinstance(cause, httpx.TransportError), RunFailed,
             f"{repo_id} is not on disk, and the connection to {constants.ENDPOINT} failed "
             f"({first_line(cause)}). Is this machine offline? {_AGAIN}"),
        ]  # fmt: skip
        if found := next((kind(text) for holds, kind, text in rules if holds), None):
            return found
    return None


def download(
    repo_id: str, name: str, revision: str | None, repo_type: str = "model", shown: bool = False
) -> Path | None:
    """None if the repository has no such file."""
    progress = _progress(f"Downloading {name} of {repo_id}", shown)
    try:
        options = {"repo_type": repo_type, "revision": revision, "tqdm_class": progress}
        return Path(hf_hub_download(repo_id, name, **options))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError as error:
        raise UserError(first_line(error).rstrip(".")) from None
    except Exception as error:  # The network, Xet and the disk each raise their own kinds.
        if cause := explain(repo_id, error):
            raise cause from error
        if 404 in map(_status, _causes(error)):  # A mirror may not say what it is that it lacks.
            return None
        raise RunFailed(f"downloading {name} of {repo_id} failed: {first_line(error)}") from error
