"""Exports a finished run as GGUF with llama.cpp, then corrects and verifies its metadata."""

import re
import sys
from pathlib import Path
from typing import Any

from runner.errors import RunFailed, UserError
from runner.export.llama_cpp import CONVERTER_TYPES, UNKNOWN_TOKENIZER, LlamaCpp
from runner.export.rebuild import merge
from runner.export.schema_file import save_schema
from runner.runs import checksums, storage, trust
from runner.runs.folder import Run, read_json
from runner.scoring.restrictions import stored_choices, stored_schema
from runner.system.console import log
from runner.system.imports import import_quietly

WEIGHTS, MODELFILE, GRAMMAR = "model.gguf", "Modelfile", "choices.gbnf"
_QUANTIZER_TYPES = ("q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q4_0", "q3_k_m", "q2_k")
TYPES = (*CONVERTER_TYPES, *_QUANTIZER_TYPES)
# The GGUF type that holds the weights of each `hardware.precision` without rounding them.
_LOSSLESS_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
# Raise the number when a fix changes what an export holds, so that older ones are made again.
_REVISION_LINE = "# Written by Recipe Runner, GGUF export revision 2."
# These entries make llama.cpp decode greedily by default, as `generate` does for a chat.
_GREEDY = {"general.sampling.temp": 0.0, "general.sampling.penalty_repeat": 1.0}
_DEFAULT_ROPE_BASE = 10_000


def _convert(run: Run, tool: LlamaCpp, kind: str, attempts: list[set[int]], scratch: Path) -> Path:
    """Converts the run's `model/` to a GGUF file of type `kind` in `scratch`, and returns it.

    Each of `attempts` is a set of added tokens to hide from the converter. The sets are tried in
    turn until the converter recognises the tokenizer.
    """
    from runner.export.gguf_staging import stage

    if kind in CONVERTER_TYPES:
        converter_type = kind
    else:
        converter_type = _LOSSLESS_TYPES[run.recipe.hardware.precision]
    converted, quantized = scratch / "converted.gguf", scratch / "quantized.gguf"
    options = ["--outfile", converted, "--outtype", converter_type, f"--model-name={run.id}"]
    for number, hidden in enumerate(attempts, start=1):
        staged = scratch / f"model-{number}"
        stage(run.model_dir, staged, hidden)
        try:
            tool.call("converter", sys.executable, tool.converter, staged, *options)
            break
        except RunFailed as error:
            if UNKNOWN_TOKENIZER not in str(error) or number == len(attempts):
                raise
    if converter_type == kind:
        return converted
    tool.call("quantizer", tool.quantizer(), converted, quantized, kind)
    converted.unlink()
    return quantized


def _require_rope_base(model: Path, metadata: dict[str, Any]) -> None:
    """Raises if the GGUF metadata lacks the model's non-default `rope_theta`.

    A converter from before transformers 5 silently loses that setting.
    """
    config = read_json(model / "config.json")
    base = (config.get("text_config") or config).get("rope_theta") or _DEFAULT_ROPE_BASE
    if base != _DEFAULT_ROPE_BASE and not any(key.endswith(".rope.freq_base") for key in metadata):
        raise RunFailed(
            "llama.cpp's converter left out the model's rope_theta, which would change its "
            "answers. Converters from before transformers 5 do that, so use a newer llama.cpp."
        )


def _write(run: Run, tool: LlamaCpp, kind: str, folder: Path) -> None:
    """Writes the GGUF file, its Modelfile and their checksums into `folder`."""
    import_quietly("runner.system.preload")
    from runner.data.chat_format import ChatFormat
    from runner.export.gguf_staging import tokens_to_hide
    from runner.export.gguf_template import template_metadata
    from runner.export.gguf_vocabulary import vocabulary_metadata
    from runner.export.modelfile import modelfile
    from runner.model.loader import load_tokenizer

    tokenizer = load_tokenizer(run.model_dir, run.recipe)
    format = ChatFormat(tokenizer) if run.is_chat else None
    eos_ids = read_json(run.model_dir / "generation_config.json").get("eos_token_id")
    stop_ids = eos_ids if isinstance(eos_ids, list) else [tokenizer.eos_token_id]
    file = (folder / WEIGHTS).absolute()
    with storage.scratch_folder(run.model_dir) as scratch:
        converted = _convert(run, tool, kind, tokens_to_hide(tokenizer), Path(scratch).absolute())
        metadata = tool.metadata(converted)
        _require_rope_base(run.model_dir, metadata)
        changes = vocabulary_metadata(metadata, tokenizer, format, stop_ids)
        if format:
            changes |= template_metadata(metadata, tokenizer) | _GREEDY
        tool.rewrite(converted, file, changes)
    written = tool.metadata(file)
    if wrong := [key for key, value in changes.items() if written.get(key) != value]:
        raise RunFailed(f"{WEIGHTS}, read back, differs from the run in {', '.join(wrong)}.")
    bos = tokenizer.bos_token if written["tokenizer.ggml.add_bos_token"] else ""
    text = modelfile(WEIGHTS, format, bos, tokenizer.convert_ids_to_tokens(stop_ids))
    (folder / MODELFILE).write_text(f"{text}{_REVISION_LINE}\n", encoding="utf-8")
    checksums.seal(folder)


def _write_grammar(choices: list[str], file: Path) -> None:
    """Writes a GBNF grammar that allows only `choices` as answers, or deletes `file` if none."""
    if not choices:
        file.unlink(missing_ok=True)
        return
    literals = []
    for choice in choices:
        escaped = re.sub(r'["\\\x00-\x1f]', lambda match: f"\\x{ord(match[0]):02x}", choice)
        literals.append(f'"{escaped}"')
    storage.write_text(file, f"root ::= {' | '.join(literals)}\n")


def _replace(run: Run, tool: LlamaCpp, kind: str, folder: Path, outdated: bool) -> None:
    """Writes a new GGUF export to `folder`. An export already there is kept under another name."""
    if kind not in CONVERTER_TYPES:
        tool.quantizer()  # A missing quantizer is reported before the slow merge and conversion.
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
    """Returns whether a GGUF export was written by another version of the exporter.

    The exporter's version number is in the last line of the Modelfile that it generates.
    """
    text = (folder / MODELFILE).read_text(encoding="utf-8")
    return text.startswith("FROM ") and not text.endswith(f"{_REVISION_LINE}\n")


def export_gguf(run: Run, quantize: str | None = None, llama_cpp: str | None = None) -> Path:
    """Exports a finished run as GGUF, unless an undamaged export by this exporter version exists.

    Returns the folder inside the run that holds the file, its Modelfile, any GBNF grammar that
    restricts answers to the run's `data.choices`, and any `schema.json`.
    """
    run.require_finished()
    if run.summary.has_images:
        raise UserError(f"{run.id} is trained on images, and a GGUF export has no vision tower.")
    folder = storage.inside(run.path, f"gguf-{quantize}" if quantize else "gguf")
    fault = checksums.find_damage(folder, [WEIGHTS, MODELFILE])
    outdated = not fault and _is_outdated(folder)
    if outdated:
        log.warning(
            f"{folder} is from an earlier release, whose files could drop tokens from answers or "
            "give another prompt than the trained one. It has to be converted again."
        )
    if fault or outdated:
        kind = quantize or _LOSSLESS_TYPES[run.recipe.hardware.precision]
        _replace(run, LlamaCpp.find(llama_cpp), kind, folder, outdated)
    # The grammar is written each time and has no checksum, as a finished run's choices can change.
    _write_grammar(stored_choices(run), folder / GRAMMAR)
    save_schema(stored_schema(run), folder)
    return folder
