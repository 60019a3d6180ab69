"""The `export` command, which writes a run as GGUF, for llama.cpp and Ollama."""

import shlex
import sys

from runner import api
from runner.cli.output import print_json, print_rows
from runner.cli.parsing import Parser
from runner.export import gguf
from runner.report.terminal_text import short_path, size_text
from runner.system.console import log


def _suggest_serving(export: api.Export) -> None:
    """Logs the commands that run the exported model in llama.cpp and in Ollama."""
    program = "llama-cli" if export.run.is_chat else "llama-completion"
    llama_cpp = [program, "-m", short_path(export.path)]
    if export.grammar:
        log.info("The grammar keeps llama.cpp to data.choices. Ollama may give other answers.")
        llama_cpp += ["--grammar-file", short_path(export.grammar)]
    if export.schema:
        log.info("To keep Ollama to data.schema, send schema.json as each request's `format`.")
        llama_cpp += ["--json-schema-file", short_path(export.schema)]
    llama_cpp += ["--temp", "0"]
    ollama = ["ollama", "create", export.run.id, "-f", short_path(export.modelfile)]
    log.info(f"Next: {shlex.join(llama_cpp)}\n      {shlex.join(ollama)}")


def command(arguments: list[str]) -> None:
    parser = Parser("export").takes_runs("run").takes_trust()
    add = parser.add_argument
    add("--to", choices=["gguf"], default="gguf", help="the format (gguf)")
    add("--quantize", type=str.lower, choices=gguf.TYPES, metavar="TYPE", help="%(choices)s")
    add("--llama-cpp", metavar="DIR", help="llama.cpp's folder ($LLAMA_CPP, or else on the PATH)")
    options = parser.read(arguments)
    export = api.export(
        options.run,
        quantize=options.quantize,
        llama_cpp=options.llama_cpp,
        output_dir=options.output_dir,
        trust_code=options.trust_code,
    )
    if options.json:
        print_json(export.as_json())
        return
    print_rows(
        [(short_path(export.path), size_text(export.bytes)), (short_path(export.modelfile), "")]
    )
    sys.stdout.flush()
    _suggest_serving(export)
