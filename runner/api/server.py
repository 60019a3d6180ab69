"""`serve`: a run or another model behind an OpenAI-compatible API."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.api.calls import Overrides, RunReference, api_function
from runner.api.generation_options import GenerationOptions
from runner.api.option_limits import checked
from runner.api.run_models import LocalModels, models_for
from runner.errors import UserError
from runner.serving.listener import listening_socket, running, url_of


@dataclass(frozen=True)
class Server:
    """A server that has begun to answer."""

    url: str
    """The base URL to give to a client, which ends in `/v1`."""
    model: str
    """The name under which the model is listed."""
    stop: Callable[[], None] = field(repr=False)
    """Makes `serve` return. Any thread may call it."""

    def as_json(self) -> dict[str, Any]:
        return {"url": self.url, "model": self.model}


def _checked_key(api_key: str | None) -> str | None:
    key = (os.environ.get("RUNNER_API_KEY") or None) if api_key is None else api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise UserError("--api-key should be letters, digits and signs of ASCII, and not empty.")
    return key


@api_function
def serve(
    run: RunReference,
    overrides: Overrides = (),
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    any_answer: bool = False,
    on_ready: Callable[[Server], None] | None = None,
    output_dir: str | Path = "outputs",
    trust_code: bool = False,
) -> None:
    """Answers requests with a run, a Hub model or a model's folder, until it is stopped.

    A `host` other than loopback needs an `api_key`, which may also be in `RUNNER_API_KEY`. Port 0
    takes any free one. `on_ready` receives the `Server` once the model is loaded.
    """
    key = _checked_key(api_key)
    options = GenerationOptions(any_answer=any_answer, overrides=overrides)
    if options.hardware.get("sharding", "none") != "none":
        raise UserError("hardware.sharding: serve keeps its model on one device.")
    with listening_socket(host, checked("port", port), has_key=bool(key)) as listener:
        models = models_for(run, options, output_dir, trust_code)
        assert isinstance(models, LocalModels)
        hardware = models.hardware()  # This imports torch, so every check comes before it.

        from runner.model import runtime
        from runner.serving.routes import application
        from runner.serving.served_model import ServedModel

        served = ServedModel(models.name, models.load(hardware), models.choices, models.schema)
        scheduler = served.scheduler
        runtime.keep_tensors_off_the_heap()
        with runtime.configured(hardware), running(application(served, key), listener):
            try:
                if on_ready:
                    on_ready(Server(url_of(listener), models.name, scheduler.stop))
                scheduler.run()
            finally:
                scheduler.close()
