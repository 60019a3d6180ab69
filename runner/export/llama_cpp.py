"""Finds and runs llama.cpp's programs: its converter, its quantizer and its `gguf` package."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import RunFailed, UserError
from runner.system.console import log

CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")
"""The weight types that llama.cpp's converter writes itself. All others need `llama-quantize`."""
UNKNOWN_TOKENIZER = (
    "it knows a fixed list of tokenizers, and not this one, with or without its added tokens; "
    "a newer llama.cpp may, if it is the tokenizer of a published model"
)
_CONVERTER = "convert_hf_to_gguf.py"
_HOW_TO_INSTALL = (
    "To get it:\n  git clone --depth 1 https://github.com/ggml-org/llama.cpp\n"
    "Nothing needs building. Then add `--llama-cpp llama.cpp`, or set LLAMA_CPP to that folder."
)
# A phrase in the last line of a failed program's output, and the explanation to show for it.
_CAUSES = {
    "pre-tokenizer was not recognized": UNKNOWN_TOKENIZER,
    "is not supported": "it does not know this architecture; a newer llama.cpp may",
}


@dataclass(frozen=True)
class LlamaCpp:
    """A local copy of llama.cpp, whose programs are run as subprocesses."""

    converter: Path

    @classmethod
    def find(cls, given: str | None) -> "LlamaCpp":
        """Locates llama.cpp from the `given` path, or else from `LLAMA_CPP` or the `PATH`.

        A path may name llama.cpp's folder or its converter script.
        """
        location = given or os.environ.get("LLAMA_CPP") or shutil.which(_CONVERTER)
        if not location:
            raise UserError(
                f"GGUF needs llama.cpp's {_CONVERTER}, which was not found. {_HOW_TO_INSTALL}"
            )
        path = Path(location).expanduser().resolve()
        if path.is_dir():
            path /= _CONVERTER
        if not path.is_file():
            raise UserError(f"There is no {path}, llama.cpp's converter. {_HOW_TO_INSTALL}")
        return cls(path)

    def quantizer(self) -> str:
        """Returns the path of `llama-quantize`, or raises `UserError` if it is not found."""
        folder = self.converter.parent
        folders = [str(folder), str(folder / "build/bin"), os.environ.get("PATH", "")]
        program = shutil.which("llama-quantize", path=os.pathsep.join(folders))
        if not program:
            raise UserError(
                "--quantize: this type needs llama.cpp's llama-quantize, built in its folder or on "
                f"the PATH. The converter alone makes {', '.join(CONVERTER_TYPES)}."
            )
        return program

    def call(self, label: str, *command: object) -> str:
        """Runs a command in llama.cpp's folder and returns its stdout.

        `label` names the program in the log, and in the `RunFailed` that a failure raises.
        """
        libraries = [str(self.converter.with_name("gguf-py")), os.environ.get("PYTHONPATH", "")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, libraries))}
        process = subprocess.run(
            list(map(str, command)),
            env=environment,
            cwd=self.converter.parent,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        log.debug(f"llama.cpp's {label}:\n{process.stderr}")
        if process.returncode:
            last_line = process.stderr.strip().rpartition("\n")[2][:300]
            known_cause = next((text for key, text in _CAUSES.items() if key in last_line), None)
            cause = known_cause or last_line or f"status {process.returncode}"
            raise RunFailed(f"llama.cpp's {label} failed: {cause}. The run's run.log has it all.")
        return process.stdout

    def metadata(self, file: Path) -> dict[str, Any]:
        """Returns the metadata entries of a GGUF file."""
        dump = ["-m", "gguf.scripts.gguf_dump", file, "--json", "--json-array", "--no-tensors"]
        fields = json.loads(self.call("gguf_dump", sys.executable, *dump))["metadata"]
        return {key: field.get("value") for key, field in fields.items()}

    def rewrite(self, source: Path, target: Path, changes: dict[str, Any]) -> None:
        """Copies the GGUF file `source` to `target`, setting the metadata entries in `changes`."""
        file = source.with_name("changes.json")
        file.write_text(json.dumps(changes), encoding="utf-8")
        script = Path(__file__).with_name("gguf_rewrite.py")
        self.call("gguf package", sys.executable, "-P", script, source, target, file)
