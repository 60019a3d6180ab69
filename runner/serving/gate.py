"""Refuses a request before its body is read, if it may not come in or the server is full."""

import hmac
import json
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from runner.serving.api_errors import ApiError
from runner.serving.listener import is_loopback

MOST_REQUESTS = 256
"""The most requests that may be running or waiting at once."""


def json_response(content: Any, status: int = 200, **headers: str) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
    return json_response(error.as_json(), error.status, **headers.get(error.status, {}))


def _is_this_machine(url: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(url).hostname or ""
        return name == "localhost" or name.endswith(".localhost") or is_loopback(name)
    return False


class Gate:
    """An ASGI middleware that checks the key and counts the requests. `/health` is always open."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key
        self._requests = 0

    def _refusal(self, headers: Headers) -> ApiError | None:
        if self._api_key:
            scheme, _, sent = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(sent.strip().encode(), self._api_key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                return ApiError("The API key is wrong or missing.", 401, code="invalid_api_key")
        else:
            # Any web page can make a browser call loopback, also under a host name of its own.
            host = "//" + headers.get("host", "localhost")
            if not (_is_this_machine(host) and _is_this_machine(headers.get("origin", host))):
                return ApiError("A request from another host needs a server with --api-key.", 403)
        if self._requests >= MOST_REQUESTS:
            message = f"The server already has {MOST_REQUESTS} requests. Try again shortly."
            return ApiError(message, 429, code="rate_limit_exceeded")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != "/health" and (error := self._refusal(Headers(scope=scope))):
            await error_response(error)(scope, receive, send)
            return
        self._requests += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._requests -= 1
