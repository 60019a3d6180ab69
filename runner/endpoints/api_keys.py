"""Decides which endpoints are sent `OPENAI_API_KEY`.

A recipe file or a stored run may be anyone's, so an endpoint that only a file names gets no key.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from runner.config.judge_entries import endpoint_url

# The list is in the environment, so that ranks and a sweep's workers inherit it.
_NAMED = "RUNNER_NAMED_ENDPOINTS"
_IN_AN_OVERRIDE = re.compile(r"""\bendpoint['"]?\s*[:=]\s*['"]?(https?://[^\s'",}]+)""")


@contextmanager
def forgetting_named_endpoints() -> Iterator[None]:
    """Limits what `allow_key_for` allows inside the block to that block."""
    before = os.environ.get(_NAMED, "")
    try:
        yield
    finally:
        if os.environ.get(_NAMED):
            os.environ[_NAMED] = before


def allow_key_for(url: str) -> None:
    """Records that the user has named this endpoint in the current command."""
    os.environ[_NAMED] = f"{os.environ.get(_NAMED, '')} {url}"


def allow_key_for_overrides(lines: Iterable[str]) -> None:
    """Records the endpoint of each judge that the command-line overrides spell out."""
    for line in lines:
        for url in _IN_AN_OVERRIDE.findall(line):
            allow_key_for(url)


def may_get_key(url: str) -> bool:
    """Returns whether the user named this endpoint in this command or in `OPENAI_BASE_URL`."""
    for named in [*os.environ.get(_NAMED, "").split(), os.environ.get("OPENAI_BASE_URL", "")]:
        with suppress(ValueError):
            if endpoint_url(named) == url:
                return True
    return False
