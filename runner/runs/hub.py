"""The commit of a Hub repository, from the local cache first: a push upstream restarts no run."""

import os
import re
from pathlib import Path

from runner.errors import UserError, first_line


def _repository(repo_id: str, repo_type: str) -> Path:
    # What huggingface_hub works out, without the time that importing it takes.
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{user_cache}/huggingface"
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    name = "--".join([f"{repo_type}s", *repo_id.split("/")])
    return Path(os.path.expandvars(cache or f"{home}/hub")).expanduser() / name


def commit_of(repo_id: str, revision: str | None, repo_type: str = "model") -> str:
    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    reference = _repository(repo_id, repo_type) / "refs" / (revision or "main")
    if not reference.is_file():
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import GatedRepoError
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
        small_file = "config.json" if repo_type == "model" else "README.md"
        try:
            hf_hub_download(repo_id, small_file, repo_type=repo_type, revision=revision)
        except GatedRepoError:
            raise UserError(f"{repo_id} is gated; accept its terms, then `hf auth login`") from None
        except Exception as error:
            # Asking records the commit even where the repository has no such file.
            if not reference.is_file():
                cause = first_line(error).rstrip(".")
                raise UserError(f"{repo_id} is not on disk, and the Hub gave: {cause}") from None
    return reference.read_text().strip()


def has_weights(repo_id: str, commit: str) -> bool:
    snapshot = _repository(repo_id, "model") / "snapshots" / commit
    return any(file.suffix in (".safetensors", ".bin") for file in snapshot.glob("*"))
