"""Sends single requests to an endpoint with the official client, and sorts what can go wrong."""

import importlib.util
import math
import os
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from runner.endpoints.api_keys import may_get_key
from runner.errors import RunFailed, UserError

_LONGEST_MESSAGE = 300
# The client would also describe this machine in headers, and add any from the environment.
_NEEDED_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-length",
                   "content-type", "user-agent"}  # fmt: skip


class CallFailed(Exception):
    """One call has failed in a way that another attempt may not repeat."""


class RateLimited(CallFailed):
    """The endpoint has answered 429, perhaps with the number of seconds to wait."""

    def __init__(self, message: str, seconds: float | None) -> None:
        super().__init__(message)
        self.seconds = seconds


class Refused(CallFailed):
    """The endpoint finds fault with this very request, so repeating it would not help."""


def require_client() -> None:
    if not importlib.util.find_spec("openai"):
        raise UserError('Calling an endpoint is an extra. Run pip install ".[openai]".')


def number_from_environment(name: str, default: float) -> float:
    with suppress(ValueError):
        if 0 < (number := float(os.environ.get(name) or default)) < math.inf:
            return number
    raise UserError(f"{name} should be a number above 0.")


def _seconds_to_wait(headers: Any) -> float | None:
    """Reads a `Retry-After` header, which holds seconds or a date."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None


class Connection:
    """A client for one endpoint, which several threads may share. It repeats no request."""

    def __init__(self, url: str) -> None:
        require_client()
        import openai

        self.url = url
        self._is_named = may_get_key(url)
        self._key = os.environ.get("OPENAI_API_KEY", "").strip() if self._is_named else ""
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError("OPENAI_API_KEY holds a character that no key has.")
        self._timeout = number_from_environment("RUNNER_ENDPOINT_TIMEOUT", 300)
        http_client = openai.DefaultHttpxClient(
            follow_redirects=False, event_hooks={"request": [self._drop_headers]}
        )
        self._client = openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",
            max_retries=0,
            timeout=openai.Timeout(self._timeout, connect=min(self._timeout, 10)),
            http_client=http_client,
        )

    def _drop_headers(self, request: Any) -> None:
        for name in list(request.headers):
            is_keyless = name == "authorization" and not self._key
            is_private = not self._is_named and name not in _NEEDED_HEADERS
            if is_keyless or is_private or name.startswith("x-stainless"):
                del request.headers[name]

    def close(self) -> None:
        self._client.close()

    def models(self) -> list[dict[str, Any]] | None:
        """Returns the models that the endpoint lists, or None if it gives no such list."""
        import openai

        with suppress(openai.OpenAIError, ValueError, LookupError, TypeError):
            options: Any = {"timeout": min(self._timeout, 10)}
            listing: Any = self._client.get("/models", cast_to=object, options=options)
            return [model for model in listing["data"] if isinstance(model, dict)]
        return None

    def complete(self, body: dict[str, Any]) -> Any:
        """Returns the response to a chat request.

        Raises `CallFailed` for a fault of this call, and a `RunnerError` if no call can succeed.
        """
        import openai

        try:
            return self._client.post("/chat/completions", cast_to=object, body=body)
        except openai.APITimeoutError:
            raise CallFailed(f"no reply within {self._timeout:g} s") from None
        except openai.APIConnectionError as error:
            cause = self._shown(str(error.__cause__ or error))
            raise CallFailed(f"the connection failed ({cause})") from None
        except openai.APIStatusError as error:
            raise self._failure_of(error) from None
        except ValueError:
            raise CallFailed("the reply is no JSON") from None

    def _shown(self, text: str) -> str:
        """Returns a server's words on one line and without the key, which they may repeat."""
        if self._key:
            text = text.replace(self._key, "[the key]")
        return " ".join(text.split())[:_LONGEST_MESSAGE].rstrip(".")

    def _failure_of(self, error: Any) -> Exception:
        status = error.status_code
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        message = self._shown(f"HTTP {status}: {said or error.response.reason_phrase}")
        if status == 429 and error.code == "insufficient_quota":
            return RunFailed(f"{self.url}: {message}.")
        if status == 429:
            return RateLimited(message, _seconds_to_wait(error.response.headers))
        if status in (401, 403):
            return UserError(f"{self.url}: {message}.{self._advice_on_key()}")
        if status in (404, 405) or status < 400:
            return UserError(f"{self.url}: {message}. Check the URL and the model's name.")
        return CallFailed(message) if status >= 500 or status in (408, 409) else Refused(message)

    def _advice_on_key(self) -> str:
        if not self._is_named:
            return (
                " No key was sent, because only a file names this endpoint. To send "
                f"OPENAI_API_KEY there, set OPENAI_BASE_URL={self.url}."
            )
        return "" if self._key else " Put its key in OPENAI_API_KEY."
