"""The vocabulary of a GGUF file, corrected so that llama.cpp reads and writes as `generate` does.

The converter guesses the types of added tokens from their spelling, and for a SentencePiece model
it reads `tokenizer.model`, which lacks them. The run's tokenizer is the authority on both.
"""

import json
from enum import IntEnum
from typing import Any

from transformers import PreTrainedTokenizerFast

from runner.data.chat_format import ChatFormat
from runner.data.renderer import QUESTION
from runner.data.templates import adds_bos
from runner.errors import RunFailed
from runner.system.console import log

_SPACE = "▁"
"""How SentencePiece spells a space."""
# llama.cpp stops at a token with one of these spellings, whatever the file says of it.
_ALWAYS_STOPS = (
    *("<|end|>", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|return|>", "<|call|>"),
    *("<|calls|>", "<|flush|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<turn|>"),
    *("<end_of_utterance>", "</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]"),
)


class TokenType(IntEnum):
    """As GGUF numbers them. llama.cpp leaves control and unused tokens out of an answer."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def _control_tokens(
    tokenizer: PreTrainedTokenizerFast, prompt: str | None, stops: list[int]
) -> set[int]:
    """The tokens that are no part of an answer.

    A chat's answer keeps its special tokens in `generate`. So in a chat, only those stay control
    tokens that frame a text or open a turn.
    """
    special = {n: t.content for n, t in tokenizer.added_tokens_decoder.items() if t.special}
    if prompt is None:
        return {*stops, *special}
    framing = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token)
    return {*stops, *(n for n, text in special.items() if text in framing or text in prompt)}


def _token_table(
    found: dict[str, Any], tokenizer: PreTrainedTokenizerFast, control: set[int]
) -> dict[str, Any]:
    texts, types = list(found["tokenizer.ggml.tokens"]), list(found["tokenizer.ggml.token_type"])
    for number, token in tokenizer.added_tokens_decoder.items():
        if number >= len(texts):
            if token.special:  # Some tokenizers have an image token for which the model has no row.
                continue
            raise RunFailed(f"llama.cpp's converter left out the token {token.content!r}.")
        if types[number] in (TokenType.UNKNOWN, TokenType.BYTE):
            continue
        stands_for_spaces = _SPACE in token.content and _SPACE not in tokenizer.decode([number])
        if stands_for_spaces and texts[number].replace(" ", _SPACE) == token.content:
            continue  # The converter has already spelt its spaces as llama.cpp wants them.
        texts[number] = token.content
        types[number] = TokenType.CONTROL if number in control else TokenType.USER_DEFINED
    return {"tokenizer.ggml.tokens": texts, "tokenizer.ggml.token_type": types}


def _stop_tokens(found: dict[str, Any], stops: list[int]) -> dict[str, Any]:
    """The converter takes only the tokenizer's EOS, and an answer may end in another token."""
    eos = found.get("tokenizer.ggml.eos_token_id", stops[0])
    ends = dict.fromkeys([eos, *stops])
    roles = zip(("eos", "eot", "eom"), ends, strict=False)
    return {f"tokenizer.ggml.{role}_token_id": token for role, token in roles}


def _merge_scores(texts: list[str], tokenizer: PreTrainedTokenizerFast) -> list[float]:
    """llama.cpp first joins the pair whose result scores highest, so early merges score high."""
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"].get("merges", [])
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    return [float(-ranks.get(text, len(merges))) for text in texts]


def _sentencepiece_settings(
    found: dict[str, Any], tokenizer: PreTrainedTokenizerFast, prompt: str | None
) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    # Without a `tokenizer.model`, the converter gives all pieces the same score.
    if len(set(found.get("tokenizer.ggml.scores", []))) == 1:
        entries["tokenizer.ggml.scores"] = _merge_scores(found["tokenizer.ggml.tokens"], tokenizer)
    # llama.cpp has one switch for a space at the start of a text and after each added token.
    # The start of the prompt decides, and in a chat that is usually an added token.
    first = next((t for t in tokenizer.get_added_vocab() if (prompt or "").startswith(t)), "")
    pieces = "".join(tokenizer.tokenize(first + "a"))
    entries["tokenizer.ggml.add_space_prefix"] = pieces.endswith(_SPACE + "a")
    return entries


def _warn_of_forced_stops(tokenizer: PreTrainedTokenizerFast, stops: list[int]) -> None:
    for number, token in tokenizer.added_tokens_decoder.items():
        if token.content in _ALWAYS_STOPS and not token.special and number not in stops:
            log.warning(
                f"llama.cpp ends an answer at any token that is spelt {token.content}, and no GGUF "
                "file can change that. If answers hold this token, train with another spelling."
            )


def vocabulary_metadata(
    found: dict[str, Any],
    tokenizer: PreTrainedTokenizerFast,
    format: ChatFormat | None,
    stops: list[int],
) -> dict[str, Any]:
    """The entries to put over those that were `found` in the converter's file."""
    prompt = format.prompt([QUESTION]) if format else None
    _warn_of_forced_stops(tokenizer, stops)
    entries = _token_table(found, tokenizer, _control_tokens(tokenizer, prompt, stops))
    entries |= _stop_tokens(found, stops)
    # A chat's prompt is tokenized as it stands, so it has a BOS only if its template writes one.
    has_bos = adds_bos(tokenizer) and (prompt is None or prompt.startswith(tokenizer.bos_token))
    entries |= {"tokenizer.ggml.add_bos_token": has_bos, "tokenizer.ggml.add_eos_token": False}
    if found.get("tokenizer.ggml.model") == "llama":
        entries |= _sentencepiece_settings(found, tokenizer, prompt)
    return entries
