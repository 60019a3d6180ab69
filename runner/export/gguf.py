"""A finished run as a GGUF file, made by llama.cpp's own programs and then read back."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.console import log
from runner.errors import RunFailed, UserError
from runner.evaluation.sets import stored_choices
from runner.export.making import merge
from runner.imports import import_quietly
from runner.runs import checksums, storage, trust
from runner.runs.folder import Run, read_json

WEIGHTS, MODELFILE, GRAMMAR = "model.gguf", "Modelfile", "choices.gbnf"
_CONVERTER = "convert_hf_to_gguf.py"
_BY_CONVERTER = ("f32", "f16", "bf16", "q8_0")
TYPES = (*_BY_CONVERTER, "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q4_0", "q3_k_m", "q2_k")
_UNROUNDED = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
_GET_IT = (
    "To get it:\n  git clone --depth 1 https://github.com/ggml-org/llama.cpp\n"
    "Nothing needs building. Then add `--llama-cpp llama.cpp`, or set LLAMA_CPP to that folder."
)
_CAUSES = {
    "pre-tokenizer was not recognized": "it knows a fixed list of tokenizers, and not this one; "
    "one that was trained from scratch is never among them",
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

    def script(self, name: str, *arguments: object) -> str:
        return self.call(name, sys.executable, "-m", f"gguf.scripts.{name}", *arguments)

    def metadata(self, file: Path) -> dict[str, Any]:
        fields = json.loads(self.script("gguf_dump", file, "--json", "--no-tensors"))["metadata"]
        return {key: field.get("value") for key, field in fields.items()}


def _stage(model: Path, folder: Path) -> None:
    """`model/` as the converter wants it, without a copy of its weights."""
    for file in model.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file.resolve())
    config = read_json(model / "config.json")
    context = {"n_ctx": config["n_positions"]} if "n_positions" in config else {}
    (folder / "config.json").write_text(json.dumps(context | config))


def _convert(run: Run, tool: LlamaCpp, kind: str, stops: list[int], file: Path) -> dict[str, Any]:
    """Returns the metadata that the finished file has."""
    first = kind if kind in _BY_CONVERTER else _UNROUNDED[run.recipe.hardware.precision]
    with storage.scratch_folder(run.model_dir) as scratch:
        (staged := Path(scratch, "model").absolute()).mkdir()
        _stage(run.model_dir, staged)
        made, options = staged.with_name("1.gguf"), ["--outtype", first, f"--model-name={run.id}"]
        tool.call("converter", sys.executable, tool.converter, staged, "--outfile", made, *options)
        if first != kind:
            tool.call("quantizer", tool.quantizer(), made, made := made.with_name("2.gguf"), kind)
        found = tool.metadata(made)
        # The converter takes only the tokenizer's EOS, and an answer may end in another token.
        more = [token for token in stops if token != found.get("tokenizer.ggml.eos_token_id")]
        if not more:
            made.rename(file)
            return found
        roles = zip(("eot", "eom"), more, strict=False)
        changes = [part for role, token in roles for part in ("--special-token-by-id", role, token)]
        tool.script("gguf_new_metadata", made, file, "--force", *changes)
    return tool.metadata(file)


def _write(run: Run, tool: LlamaCpp, kind: str, folder: Path) -> None:
    import_quietly("runner.preload")
    from runner.data.chat_format import ChatFormat
    from runner.export.modelfile import modelfile
    from runner.model.loading import load_tokenizer

    tokenizer = load_tokenizer(run.model_dir, run.recipe)
    format = ChatFormat(tokenizer) if run.is_chat else None
    listed = read_json(run.model_dir / "generation_config.json").get("eos_token_id")
    stops = listed if isinstance(listed, list) else [tokenizer.eos_token_id]
    found = _convert(run, tool, kind, stops, (folder / WEIGHTS).absolute())
    ends = {found.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")}
    if stops[0] not in ends:
        raise RunFailed(f"{WEIGHTS}, read back, does not stop where the run's answers end.")
    if format and found.get("tokenizer.chat_template") != format.template.source:
        raise RunFailed(f"{WEIGHTS}, read back, has another chat template than the run.")
    bos = (tokenizer.bos_token or "") * bool(found.get("tokenizer.ggml.add_bos_token"))
    text = modelfile(WEIGHTS, format, bos, tokenizer.convert_ids_to_tokens(stops))
    (folder / MODELFILE).write_text(text, encoding="utf-8")
    checksums.seal(folder)


def _write_grammar(choices: list[str], file: Path) -> None:
    if not choices:
        file.unlink(missing_ok=True)
        return
    escaped = (re.sub(r'["\\\x00-\x1f]', lambda c: f"\\x{ord(c[0]):02x}", each) for each in choices)
    storage.write_text(file, "root ::= " + " | ".join(f'"{each}"' for each in escaped) + "\n")


def _replace(run: Run, tool: LlamaCpp, kind: str, folder: Path) -> None:
    if kind not in _BY_CONVERTER:
        tool.quantizer()
    merge(run)
    trust.require_for_converting(run)
    with run.writing():
        log.info(f"Converting model/ to GGUF, as {kind}.")
        with storage.atomic_folder(folder) as scratch:
            _write(run, tool, kind, scratch)
            if folder.exists():
                aside = storage.set_aside(folder, "damaged")
                log.warning(f"{folder} was damaged or edited; it is set aside as {aside.name}.")


def export_gguf(run: Run, quantize: str | None = None, llama_cpp: str | None = None) -> Path:
    """The folder in the run's own that holds the file, its Modelfile and any grammar."""
    run.require_finished()
    folder = run.path / f"gguf-{quantize}" if quantize else run.path / "gguf"
    if checksums.fault_in(folder, [WEIGHTS, MODELFILE]):
        kind = quantize or _UNROUNDED[run.recipe.hardware.precision]
        _replace(run, LlamaCpp.find(llama_cpp), kind, folder)
    # It has no checksum and is made each time, as a finished run's choices can change.
    _write_grammar(stored_choices(run), folder / GRAMMAR)
    return folder
