"""`export`: a finished run as a GGUF file, for llama.cpp and Ollama."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.api.calls import RunReference, api_function, open_for_loading
from runner.api.option_limits import UsageError
from runner.export import gguf
from runner.runs.folder import SCHEMA, Run


@dataclass(frozen=True)
class Export:
    """The files of a run's GGUF export."""

    run: Run
    path: Path
    """The path of the GGUF file."""
    modelfile: Path
    """The path of the Modelfile, from which Ollama creates the model."""
    bytes: int
    """The size of the GGUF file."""
    quantize: str | None
    """The quantization type, or None if the weights keep the run's precision."""
    grammar: Path | None
    """The grammar file that restricts llama.cpp to the run's `data.choices`, if it has any."""
    schema: Path | None = None
    """The JSON Schema to give llama.cpp or Ollama, if the run has a `data.schema`."""

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.run.id,
            "path": str(self.path),
            "modelfile": str(self.modelfile),
            "bytes": self.bytes,
            "quantize": self.quantize,
            "grammar": str(self.grammar) if self.grammar else None,
            "schema": str(self.schema) if self.schema else None,
        }


@api_function
def export(
    run: RunReference,
    *,
    quantize: str | None = None,
    llama_cpp: str | Path | None = None,
    output_dir: str | Path = "outputs",
    trust_code: bool = False,
) -> Export:
    """Writes a finished run as GGUF into the run's folder, unless that export is already there.

    `quantize` is a type such as `q4_k_m`. `llama_cpp` is llama.cpp's folder, which is otherwise
    taken from `$LLAMA_CPP` or found on the PATH.
    """
    if quantize is not None:
        quantize = str(quantize).lower()
        if quantize not in gguf.TYPES:
            raise UsageError(f"quantize takes one of {', '.join(gguf.TYPES)}.")
    opened = open_for_loading(run, output_dir, trust_code)
    folder = gguf.export_gguf(opened, quantize, str(llama_cpp) if llama_cpp else None)
    weights = folder / gguf.WEIGHTS
    grammar = folder / gguf.GRAMMAR
    return Export(
        run=opened,
        path=weights,
        modelfile=folder / gguf.MODELFILE,
        bytes=weights.stat().st_size,
        quantize=quantize,
        grammar=grammar if grammar.exists() else None,
        schema=folder / SCHEMA if opened.recipe.data.schema else None,
    )
