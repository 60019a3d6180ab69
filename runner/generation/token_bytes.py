"""Finds the bytes that each token adds to a generated text, with any kind of tokenizer."""

import re
from functools import lru_cache

from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _partial_character(spelling: str, text: str, byte_of: dict[str, int]) -> bytes:
    """Returns the bytes of a token whose decoded `text` has the replacement character."""
    if fallback := _FALLBACK_TOKEN.fullmatch(spelling):
        return bytes.fromhex(fallback[1])
    if byte_of.keys() >= set(spelling):  # Byte-level BPE spells each byte as one character.
        return bytes(map(byte_of.__getitem__, spelling))
    return text.encode()


@lru_cache(maxsize=2)
def token_bytes(tokenizer: PreTrainedTokenizerFast) -> list[bytes]:
    """Returns each token's bytes by its id. An id that no token has gets none.

    They come from the tokenizer's own decoder, so they are what a reply will hold. That goes for
    added and special tokens too, which a trained answer may contain.
    """
    backend = tokenizer.backend_tokenizer
    size = max(backend.get_vocab().values()) + 1
    # Decoded alone, a token would lose its leading space to SentencePiece.
    anchor = backend.encode("a", add_special_tokens=False).ids[-1:]
    before = backend.decode(anchor, skip_special_tokens=False)
    texts = backend.decode_batch([[*anchor, token] for token in range(size)], False)
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    spelt = []
    for token, text in enumerate(texts):
        text = text.removeprefix(before)
        if "\ufffd" in text:
            spelt.append(_partial_character(backend.id_to_token(token), text, byte_of))
        else:
            spelt.append(text.encode())
    return spelt
