"""The server's routes, which pass each request to the scheduler and send back its answers."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from runner.errors import described
from runner.serving.api_errors import ApiError
from runner.serving.gate import Gate, error_response, json_response
from runner.serving.jobs import Job
from runner.serving.request_bodies import Body
from runner.serving.responses import Answering
from runner.serving.served_model import ServedModel

MOST_BODY_BYTES = 2_000_000
MOST_BODY_BYTES_WITH_IMAGES = 16_000_000
_SECONDS_FOR_A_BODY = 30
Prepare = Callable[[bytes], tuple[Body, list[Job]]]


async def _read_body(request: Request, limit: int) -> bytes:
    """Reads a body within the limits. Starlette's own limit would not answer in OpenAI's shape."""
    too_large = ApiError(f"The body has more than {limit:,} bytes.", 413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for piece in request.stream():
                content += piece
                if len(content) > limit:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(f"The body did not arrive within {_SECONDS_FOR_A_BODY} s.", 408) from None
    return bytes(content)


class _Exchange:
    """Follows one request's jobs, and cancels them if the client leaves or one of them fails."""

    def __init__(self, request: Request, answering: Answering) -> None:
        self._answering = answering
        self._jobs = answering.jobs
        self._progress = asyncio.Event()
        for job in self._jobs:
            job.wake = self._progress.set
        self._watcher = asyncio.create_task(self._cancel_on_disconnect(request))

    async def _cancel_on_disconnect(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._cancel()

    def _cancel(self) -> None:
        for job in self._jobs:
            job.is_cancelled = True

    def close(self) -> None:
        self._cancel()
        self._watcher.cancel()

    async def _wait(self) -> None:
        """Waits for progress, and raises if a job has failed or the client has left."""
        await self._progress.wait()
        self._progress.clear()
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        for job in self._jobs:
            if job.error:  # Jobs share their error, which must not collect their tracebacks.
                raise ApiError(str(job.error), job.error.status, job.error.param)
            if job.is_cancelled:
                raise ApiError("The client has left.", 408)

    async def whole(self) -> Response:
        try:
            while not all(job.is_finished for job in self._jobs):
                await self._wait()
            self._raise_if_failed()
            return json_response(self._answering.whole())
        finally:
            self.close()

    async def events(self) -> AsyncIterator[str]:
        answering = self._answering
        try:
            while not answering.is_sent:
                await self._wait()
                if events := "".join(map(_event, answering.new_chunks())):
                    yield events
            if answering.body.stream_options.include_usage:
                yield _event(answering.with_usage([]))
            yield "data: [DONE]\n\n"
        except ApiError as error:
            yield _event(error.as_json())
        finally:
            self.close()


def _event(content: Any) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _wake(jobs: list[Job]) -> None:
    for job in jobs:
        if job.wake:
            job.wake()


class _Routes:
    def __init__(self, served: ServedModel) -> None:
        self._served = served
        self._body_limit = MOST_BODY_BYTES_WITH_IMAGES if served.takes_images else MOST_BODY_BYTES
        # One thread tokenizes, so that long prompts neither stall the streams nor add up in memory.
        self._preparer = ThreadPoolExecutor(1)

    async def health(self, request: Request) -> Response:
        return json_response({"status": "ok"})

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._served.as_json()]})

    async def model(self, request: Request) -> Response:
        if request.path_params["name"] != self._served.name:
            raise ApiError(
                f"This server has only {self._served.name}.", 404, code="model_not_found"
            )
        return json_response(self._served.as_json())

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, self._served.chat_jobs)

    async def text(self, request: Request) -> Response:
        return await self._answer(request, self._served.text_jobs)

    async def _answer(self, request: Request, prepare: Prepare) -> Response:
        served = self._served
        loop = asyncio.get_running_loop()
        content = await _read_body(request, self._body_limit)
        body, jobs = await loop.run_in_executor(self._preparer, prepare, content)
        served.scheduler.on_progress = partial(_wake_from_other_thread, loop)
        # The jobs cannot wake anyone before this coroutine next waits, so the order is safe.
        served.scheduler.submit(jobs)
        exchange = _Exchange(request, Answering(body, jobs, served.name, served.digest))
        if not body.stream:
            return await exchange.whole()
        headers = {"cache-control": "no-cache"}
        return StreamingResponse(exchange.events(), 200, headers, "text/event-stream")


def _wake_from_other_thread(loop: asyncio.AbstractEventLoop, jobs: list[Job]) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(_wake, jobs)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.url.path:.200}."
        error = ApiError(message, error.status_code)
    return error_response(error if isinstance(error, ApiError) else ApiError(described(error), 500))


def application(served: ServedModel, api_key: str | None) -> ASGIApp:
    """Returns the ASGI application that answers with this model."""
    handlers = _Routes(served)
    routes = [
        Route("/health", handlers.health),
        Route("/v1/models", handlers.models),
        Route("/v1/models/{name:path}", handlers.model),
        Route("/v1/chat/completions", handlers.chat, methods=["POST"]),
        Route("/v1/completions", handlers.text, methods=["POST"]),
    ]
    on_errors = dict.fromkeys([ApiError, HTTPException, Exception], _on_error)
    return Gate(Starlette(routes=routes, exception_handlers=on_errors), api_key)
