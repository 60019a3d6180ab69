"""Verifies an export by comparing its tensors, logits and tokenizer with the originals."""

import zlib

import torch
from transformers import PreTrainedTokenizerFast

from runner.errors import RunFailed
from runner.model import base, runtime
from runner.model.traits import CausalLM
from runner.runs.summary import Verification

# The root-mean-square difference of logits that rounding explains, relative to their standard
# deviation. In 16 bits that can exceed an adapter's whole effect, so tensors are compared too.
TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 1.5e-1}
_PROBE_TEXT = "The 3 foxes asked: what is 12 + 30?"
_AWKWARD_TEXT = " Ünï 日本語 🦊 DON'T  1234.5\n\n\tx "
_VALUES_AT_A_TIME = 1 << 22

Checksums = dict[str, int]
Traits = dict[str, object]


@torch.no_grad()
def probe(model: CausalLM, tokenizer: PreTrainedTokenizerFast, precision: str) -> torch.Tensor:
    """Returns the model's logits for one short, fixed text, as float32 on the CPU."""
    # The vocabulary's last id is included because it is a new token, if the run added any.
    ids = [len(tokenizer) - 1, *tokenizer(_PROBE_TEXT).input_ids]
    batch = torch.tensor([ids[: base.context_length(model.config)]], device=model.device)
    mixed = precision != "fp32"
    with torch.autocast(model.device.type, runtime.DTYPES[precision] if mixed else None, mixed):
        logits = model.eval()(input_ids=batch).logits
    return logits[0].float().cpu()


def compare_logits(
    folder: str, expected: torch.Tensor, actual: torch.Tensor, precision: str
) -> Verification:
    """Returns how far the logits differ, or raises `RunFailed` if rounding cannot explain it."""
    difference = actual - expected
    tolerance = TOLERANCE[precision]
    relative = float(difference.square().mean().sqrt() / expected.std())
    if not relative <= tolerance:
        raise RunFailed(
            f"{folder}/ read back from disk gives other logits: they differ by {relative:.2g} of "
            f"their spread, and {precision} explains {tolerance:g}."
        )
    largest = float(difference.abs().max())
    return Verification(max_difference=largest, relative_difference=relative, tolerance=tolerance)


def tokenizer_traits(tokenizer: PreTrainedTokenizerFast) -> Traits:
    """Returns a tokenizer's vocabulary, chat template and sample encodings, to verify a copy."""
    added = sorted(tokenizer.get_added_vocab(), key=tokenizer.convert_tokens_to_ids)
    texts = [_PROBE_TEXT, _AWKWARD_TEXT, *(f"{t}the {t} fox{t}s" for t in added[:20] + added[-20:])]
    encoded = tokenizer(texts).input_ids
    return {
        "vocabulary": tokenizer.get_vocab(),
        "ids for the same text": encoded,
        "text for the same ids": tokenizer.backend_tokenizer.decode_batch(encoded),
        "chat template": tokenizer.chat_template,
    }


def compare_tokenizers(folder: str, expected: Traits, actual: PreTrainedTokenizerFast) -> None:
    traits = tokenizer_traits(actual)
    if wrong := [name for name in expected if expected[name] != traits[name]]:
        raise RunFailed(
            f"{folder}/ read back from disk has another tokenizer: it differs in {wrong[0]}."
        )


def checksum(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> int:
    """Returns a CRC of a tensor cast to `dtype`, to compare two models without both in memory."""
    total = 0
    for part in tensor.detach().flatten().split(_VALUES_AT_A_TIME):
        total = zlib.crc32(part.to("cpu", dtype).contiguous().view(torch.uint8).numpy(), total)
    return total


def compare_tensors(folder: str, expected: Checksums, actual: Checksums) -> None:
    if wrong := [name for name, value in expected.items() if actual.get(name) != value]:
        raise RunFailed(
            f"{folder}/ read back from disk has other weights: {len(wrong):,} of "
            f"{len(expected):,} tensors differ, such as {wrong[0]}."
        )
