"""Corrects a GGUF file's vocabulary, so that llama.cpp tokenizes and decodes as `generate` does.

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
"""The character that stands for a space in SentencePiece tokens."""
# llama.cpp treats a token with one of these texts as a stop token, whatever the file says.
_ALWAYS_STOPS = (
    *("<|end|>", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|return|>", "<|call|>"),
    *("<|calls|>", "<|flush|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<turn|>"),
    *("<end_of_utterance>", "</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]"),
)


class TokenType(IntEnum):
    """The token types of GGUF. llama.cpp leaves control and unused tokens out of generated text."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def _control_tokens(
    tokenizer: PreTrainedTokenizerFast, prompt: str | None, stop_ids: list[int]
) -> set[int]:
    """Returns the ids of the tokens that llama.cpp should leave out of generated text.

    `prompt` is a sample chat prompt, or None for a text model, which hides all special tokens. The
    `generate` command keeps special tokens in a chat model's answer, so a chat model hides only the
    stop tokens, BOS, EOS, PAD, UNK and the special tokens in the prompt.
    """
    special = {n: t.content for n, t in tokenizer.added_tokens_decoder.items() if t.special}
    if prompt is None:
        return {*stop_ids, *special}
    framing = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token)
    return {*stop_ids, *(n for n, text in special.items() if text in framing or text in prompt)}


def _token_table(
    converted: dict[str, Any], tokenizer: PreTrainedTokenizerFast, control: set[int]
) -> dict[str, Any]:
    """Returns the GGUF entries for token texts and types, with the added tokens corrected."""
    texts = list(converted["tokenizer.ggml.tokens"])
    types = list(converted["tokenizer.ggml.token_type"])
    for number, token in tokenizer.added_tokens_decoder.items():
        if number >= len(texts):
            if token.special:  # Some tokenizers have an image token for which the model has no row.
                continue
            raise RunFailed(f"llama.cpp's converter left out the token {token.content!r}.")
        if types[number] in (TokenType.UNKNOWN, TokenType.BYTE):
            continue
        stands_for_spaces = _SPACE in token.content and _SPACE not in tokenizer.decode([number])
        if stands_for_spaces and texts[number].replace(" ", _SPACE) == token.content:
            continue  # The converter has already written this token's spaces as llama.cpp needs.
        texts[number] = token.content
        types[number] = TokenType.CONTROL if number in control else TokenType.USER_DEFINED
    return {"tokenizer.ggml.tokens": texts, "tokenizer.ggml.token_type": types}


def _stop_tokens(converted: dict[str, Any], stop_ids: list[int]) -> dict[str, Any]:
    """Returns the GGUF entries that name up to three stop tokens.

    The converter names only the tokenizer's EOS, but an answer may end in another token.
    """
    eos = converted.get("tokenizer.ggml.eos_token_id", stop_ids[0])
    distinct_ids = dict.fromkeys([eos, *stop_ids])
    roles = zip(("eos", "eot", "eom"), distinct_ids, strict=False)
    return {f"tokenizer.ggml.{role}_token_id": token for role, token in roles}


def _merge_scores(texts: list[str], tokenizer: PreTrainedTokenizerFast) -> list[float]:
    """Returns a SentencePiece score for each token, which reproduces the order of the BPE merges.

    llama.cpp first joins the pair whose result scores highest, so early merges get high scores.
    """
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"].get("merges", [])
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    return [float(-ranks.get(text, len(merges))) for text in texts]


def _sentencepiece_settings(
    converted: dict[str, Any], tokenizer: PreTrainedTokenizerFast, prompt: str | None
) -> dict[str, Any]:
    """Returns the GGUF entries for a SentencePiece model's token scores and leading space."""
    entries: dict[str, Any] = {}
    # Without a `tokenizer.model`, the converter gives all pieces the same score.
    if len(set(converted.get("tokenizer.ggml.scores", []))) == 1:
        texts = converted["tokenizer.ggml.tokens"]
        entries["tokenizer.ggml.scores"] = _merge_scores(texts, tokenizer)
    # llama.cpp has one switch for a space at the start of a text and after each added token.
    # The start of the prompt decides, and in a chat that is usually an added token.
    first = next((t for t in tokenizer.get_added_vocab() if (prompt or "").startswith(t)), "")
    pieces = "".join(tokenizer.tokenize(first + "a"))
    entries["tokenizer.ggml.add_space_prefix"] = pieces.endswith(_SPACE + "a")
    return entries


def _warn_of_forced_stops(tokenizer: PreTrainedTokenizerFast, stop_ids: list[int]) -> None:
    for number, token in tokenizer.added_tokens_decoder.items():
        if token.content in _ALWAYS_STOPS and not token.special and number not in stop_ids:
            log.warning(
                f"llama.cpp ends an answer at any token that is spelt {token.content}, and no GGUF "
                "file can change that. If answers hold this token, train with another spelling."
            )


def vocabulary_metadata(
    converted: dict[str, Any],
    tokenizer: PreTrainedTokenizerFast,
    format: ChatFormat | None,
    stop_ids: list[int],
) -> dict[str, Any]:
    """Returns the vocabulary entries that must replace those in the converter's GGUF file.

    `converted` is that file's metadata, and `format` is None for a model of plain text.
    """
    prompt = format.prompt([QUESTION]) if format else None
    _warn_of_forced_stops(tokenizer, stop_ids)
    entries = _token_table(converted, tokenizer, _control_tokens(tokenizer, prompt, stop_ids))
    entries |= _stop_tokens(converted, stop_ids)
    # A chat's prompt is tokenized as it stands, so it has a BOS only if its template writes one.
    has_bos = adds_bos(tokenizer) and (prompt is None or prompt.startswith(tokenizer.bos_token))
    entries |= {"tokenizer.ggml.add_bos_token": has_bos, "tokenizer.ggml.add_eos_token": False}
    if converted.get("tokenizer.ggml.model") == "llama":
        entries |= _sentencepiece_settings(converted, tokenizer, prompt)
    return entries
