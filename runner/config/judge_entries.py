"""Validates a judge among a recipe's metrics or rewards, and the address of an endpoint."""

from typing import Any, TypeGuard
from urllib.parse import urlsplit

from runner.errors import did_you_mean

JUDGE = "judge"
JUDGE_HINT = "write a judge as {name: judge, rubric: TEXT, model: MODEL}"
_KEYS = ("name", "rubric", "model", "endpoint", "revision")


def endpoint_url(text: str) -> str:
    """Returns the base URL of an OpenAI-compatible API in one spelling, or raises `ValueError`.

    No message repeats the text, because it may hold a password.
    """
    parts = urlsplit(text.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("an endpoint is a URL, such as http://127.0.0.1:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError(
            "an endpoint's URL cannot hold a password or a query; put the key in OPENAI_API_KEY"
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return f"{parts.scheme}://{parts.netloc.lower()}{path}"


def is_judge(entry: object) -> TypeGuard[dict[str, Any]]:
    """Returns whether a metric or reward is a judge, which may have any name if it has a rubric."""
    if not isinstance(entry, dict) or "_target_" in entry:
        return False
    return "rubric" in entry or entry.get("name") == JUDGE


def checked_judge(entry: dict[str, Any]) -> dict[str, Any]:
    """Validates a judge's entry, and returns it with a name and without empty keys."""
    for key, value in entry.items():
        if key not in _KEYS:
            hint = " A key belongs in OPENAI_API_KEY." if "key" in str(key) else ""
            raise ValueError(f"{key} is no key of a judge.{hint or did_you_mean(str(key), _KEYS)}")
        if not isinstance(value, str | None):
            raise ValueError(f"the {key} of a judge is text, which may need quotes")
    judge = {"name": JUDGE} | {key: entry[key].strip() for key in _KEYS if entry.get(key)}
    for key in ("rubric", "model"):
        if not judge.get(key):
            raise ValueError(f"a judge needs a {key}; {JUDGE_HINT}")
    if "endpoint" in judge:
        judge["endpoint"] = endpoint_url(judge["endpoint"])
        if "revision" in judge:
            raise ValueError("revision is for a judge from the Hub, and not behind an endpoint")
    return judge


def by_content(entry: Any) -> Any:
    """Returns a metric or reward for hashing. A pinned judge counts by its files, not its place."""
    if is_judge(entry) and "revision" in entry:
        return {key: value for key, value in entry.items() if key != "model"}
    return entry
