"""A finished run as a GGUF file, made by llama.cpp's own programs, corrected and read back."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import RunFailed, UserError
from runner.export.rebuild import merge
from runner.runs import checksums, storage, trust
from runner.runs.folder import Run, read_json
from runner.scoring.sets import stored_choices
from runner.system.console import log
from runner.system.imports import import_quietly

WEIGHTS, MODELFILE, GRAMMAR = "model.gguf", "Modelfile", "choices.gbnf"
_CONVERTER = "convert_hf_to_gguf.py"
_BY_CONVERTER = ("f32", "f16", "bf16", "q8_0")
TYPES = (*_BY_CONVERTER, "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q4_0", "q3_k_m", "q2_k")
_UNROUNDED = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
# Raise the number when a fix changes what an export holds, so that older ones are made again.
_REVISION_LINE = "# Written by Recipe Runner, GGUF export revision 2."
# llama.cpp's defaults for a request that names none. `generate` decodes a chat in this way.
_GREEDY = {"general.sampling.temp": 0.0, "general.sampling.penalty_repeat": 1.0}
_DEFAULT_ROPE_BASE = 10_000
_GET_IT = (
    "To get it:\n  git clone --depth 1 https://github.com/ggml-org/llama.cpp\n"
    "Nothing needs building. Then add `--llama-cpp llama.cpp`, or set LLAMA_CPP to that folder."
)
_UNKNOWN_TOKENIZER = (
    "it knows a fixed list of tokenizers, and not this one, with or without its added tokens; "
    "a newer llama.cpp may, if it is the tokenizer of a published model"
)
_CAUSES = {
    "pre-tokenizer was not recognized": _UNKNOWN_TOKENIZER,
    "is not supported": "it does not know this architecture; a newer llama.cpp may",
}


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path

    @classmethod
    def find(cls, given: str | None) -> "LlamaCpp":
        """`given` is its folder or its converter."""
        if not (place := given or os.environ.get("LLAMA_CPP") or shutil.which(_CONVERTER)):
            raise UserError(f"GGUF needs llama.cpp's {_CONVERTER}, which was not found. {_GET_IT}")
        path = Path(place).expanduser().resolve()
        if not (path := path / _CONVERTER if path.is_dir() else path).is_file():
            raise UserError(f"There is no {path}, llama.cpp's converter. {_GET_IT}")
        return cls(path)

    def quantizer(self) -> str:
        beside = (self.converter.parent / each for each in ("", "build/bin"))
        path = os.pathsep.join([*map(str, beside), os.environ.get("PATH", "")])
        if not (found := shutil.which("llama-quantize", path=path)):
            raise UserError(
                "--quantize: this type needs llama.cpp's llama-quantize, built in its folder or on "
                f"the PATH. The converter alone makes {', '.join(_BY_CONVERTER)}."
            )
        return found

    def call(self, what: str, *command: object) -> str:
        libraries = [str(self.converter.with_name("gguf-py")), os.environ.get("PYTHONPATH", "")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, libraries))}
        done = subprocess.run(
            list(map(str, command)), env=environment, cwd=self.converter.parent,
            stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace",
        )  # fmt: skip
        log.debug(f"llama.cpp's {what}:\n{done.stderr}")
        if done.returncode:
            last = done.stderr.strip().rpartition("\n")[2][:300] or f"status {done.returncode}"
            cause = next((cause for mark, cause in _CAUSES.items() if mark in last), last)
            raise RunFailed(f"llama.cpp's {what} failed: {cause}. The run's run.log has it all.")
        return done.stdout

    def metadata(self, file: Path) -> dict[str, Any]:
        dump = ["-m", "gguf.scripts.gguf_dump", file, "--json", "--json-array", "--no-tensors"]
        fields = json.loads(self.call("gguf_dump", sys.executable, *dump))["metadata"]
        return {key: field.get("value") for key, field in fields.items()}

    def rewrite(self, source: Path, target: Path, changes: dict[str, Any]) -> None:
        """Copies `source` to `target` with these entries in its metadata."""
        file = source.with_name("changes.json")
        file.write_text(json.dumps(changes), encoding="utf-8")
        script = Path(__file__).with_name("gguf_rewrite.py")
        self.call("gguf package", sys.executable, "-P", script, source, target, file)


def _convert(run: Run, tool: LlamaCpp, kind: str, attempts: list[set[int]], scratch: Path) -> Path:
    """The file that llama.cpp makes. Each attempt hides some added tokens from the converter."""
    from runner.export.gguf_staging import stage

    first = kind if kind in _BY_CONVERTER else _UNROUNDED[run.recipe.hardware.precision]
    converted, quantized = scratch / "converted.gguf", scratch / "quantized.gguf"
    options = ["--outfile", converted, "--outtype", first, f"--model-name={run.id}"]
    for number, hidden in enumerate(attempts, start=1):
        staged = scratch / f"model-{number}"
        stage(run.model_dir, staged, hidden)
        try:
            tool.call("converter", sys.executable, tool.converter, staged, *options)
            break
        except RunFailed as error:
            if _UNKNOWN_TOKENIZER not in str(error) or number == len(attempts):
                raise
    if first == kind:
        return converted
    tool.call("quantizer", tool.quantizer(), converted, quantized, kind)
    converted.unlink()
    return quantized


def _require_rope_base(model: Path, found: dict[str, Any]) -> None:
    """A converter from before transformers 5 loses this setting without a word."""
    config = read_json(model / "config.json")
    base = (config.get("text_config") or config).get("rope_theta") or _DEFAULT_ROPE_BASE
    if base != _DEFAULT_ROPE_BASE and not any(key.endswith(".rope.freq_base") for key in found):
        raise RunFailed(
            "llama.cpp's converter left out the model's rope_theta, which would change its "
            "answers. Converters from before transformers 5 do that, so use a newer llama.cpp."
        )


def _write(run: Run, tool: LlamaCpp, kind: str, folder: Path) -> None:
    import_quietly("runner.system.preload")
    from runner.data.chat_format import ChatFormat
    from runner.export.gguf_staging import tokens_to_hide
    from runner.export.gguf_template import template_metadata
    from runner.export.gguf_vocabulary import vocabulary_metadata
    from runner.export.modelfile import modelfile
    from runner.model.loader import load_tokenizer

    tokenizer = load_tokenizer(run.model_dir, run.recipe)
    format = ChatFormat(tokenizer) if run.is_chat else None
    listed = read_json(run.model_dir / "generation_config.json").get("eos_token_id")
    stops = listed if isinstance(listed, list) else [tokenizer.eos_token_id]
    file = (folder / WEIGHTS).absolute()
    with storage.scratch_folder(run.model_dir) as scratch:
        made = _convert(run, tool, kind, tokens_to_hide(tokenizer), Path(scratch).absolute())
        found = tool.metadata(made)
        _require_rope_base(run.model_dir, found)
        changes = vocabulary_metadata(found, tokenizer, format, stops)
        if format:
            changes |= template_metadata(found, tokenizer) | _GREEDY
        tool.rewrite(made, file, changes)
    written = tool.metadata(file)
    if wrong := [key for key, value in changes.items() if written.get(key) != value]:
        raise RunFailed(f"{WEIGHTS}, read back, differs from the run in {', '.join(wrong)}.")
    bos = tokenizer.bos_token if written["tokenizer.ggml.add_bos_token"] else ""
    text = modelfile(WEIGHTS, format, bos, tokenizer.convert_ids_to_tokens(stops))
    (folder / MODELFILE).write_text(f"{text}{_REVISION_LINE}\n", encoding="utf-8")
    checksums.seal(folder)


def _write_grammar(choices: list[str], file: Path) -> None:
    if not choices:
        file.unlink(missing_ok=True)
        return
    escaped = (re.sub(r'["\\\x00-\x1f]', lambda c: f"\\x{ord(c[0]):02x}", each) for each in choices)
    storage.write_text(file, "root ::= " + " | ".join(f'"{each}"' for each in escaped) + "\n")


def _replace(run: Run, tool: LlamaCpp, kind: str, folder: Path, outdated: bool) -> None:
    if kind not in _BY_CONVERTER:
        tool.quantizer()
    merge(run)
    trust.require_for_converting(run)
    with run.writing():
        log.info(f"Converting model/ to GGUF, as {kind}.")
        with storage.atomic_folder(folder) as scratch:
            _write(run, tool, kind, scratch)
            if outdated:
                aside = storage.set_aside(folder, "outdated")
                log.info(f"The earlier export is set aside as {aside.name}, and can be deleted.")
            elif folder.exists():
                aside = storage.set_aside(folder, "damaged")
                log.warning(f"{folder} was damaged or edited; it is set aside as {aside.name}.")


def _is_outdated(folder: Path) -> bool:
    """Whether the Modelfile is one of ours that does not end by naming the present revision."""
    text = (folder / MODELFILE).read_text(encoding="utf-8")
    return text.startswith("FROM ") and not text.endswith(f"{_REVISION_LINE}\n")


def export_gguf(run: Run, quantize: str | None = None, llama_cpp: str | None = None) -> Path:
    """The folder in the run's own that holds the file, its Modelfile and any grammar."""
    run.require_finished()
    folder = storage.inside(run.path, f"gguf-{quantize}" if quantize else "gguf")
    fault = checksums.fault_in(folder, [WEIGHTS, MODELFILE])
    outdated = not fault and _is_outdated(folder)
    if outdated:
        log.warning(
            f"{folder} is from an earlier release, whose files could drop tokens from answers or "
            "give another prompt than the trained one. It has to be converted again."
        )
    if fault or outdated:
        kind = quantize or _UNROUNDED[run.recipe.hardware.precision]
        _replace(run, LlamaCpp.find(llama_cpp), kind, folder, outdated)
    # It has no checksum and is made each time, as a finished run's choices can change.
    _write_grammar(stored_choices(run), folder / GRAMMAR)
    return folder
