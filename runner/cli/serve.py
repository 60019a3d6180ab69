"""The `serve` command, which answers through an OpenAI-compatible API until it is stopped."""

import gc
import sys
from functools import partial

from runner import api
from runner.cli.output import print_json
from runner.cli.parsing import Parser, number_for


def _announce(as_json: bool, server: api.Server) -> None:
    # Starting up is over, and from now on garbage holds requests' bodies, so it is collected often.
    gc.freeze()
    gc.set_threshold(2000)
    if as_json:
        print_json(server.as_json())
    else:
        print(f"Serving {server.model} at {server.url} until Ctrl-C.")
    sys.stdout.flush()


def command(arguments: list[str]) -> None:
    parser = Parser("serve").takes_models("run")
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="as `generate` takes them")
    add("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    add("--port", type=number_for("port"), default=8000, help="0 takes any free port (8000)")
    add("--api-key", metavar="KEY", help="what clients must send; RUNNER_API_KEY works too")
    add("--any-answer", action="store_true", help="do not keep to the run's choices or schema")
    options = parser.read(arguments)
    api.serve(
        options.run,
        options.overrides,
        host=options.host,
        port=options.port,
        api_key=options.api_key,
        any_answer=options.any_answer,
        on_ready=partial(_announce, options.json),
        output_dir=options.output_dir,
        trust_code=options.trust_code,
    )
