"""Identifies rows, prompts and answers by 64-bit hashes, which are the same in every process."""

import hashlib
import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from runner.data.rows.row import IMAGES, Row, content_with_digests

# Soft hyphens, zero-width spaces and joiners, marks of direction, and byte-order marks.
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff]")
_EMPTY_HASHER = hashlib.blake2b(digest_size=8)
_LARGE_ODD_NUMBER = np.uint64(0x9E3779B97F4A7C15)


def text_digest(text: str) -> int:
    """Returns a 64-bit hash of the text."""
    hasher = _EMPTY_HASHER.copy()  # This is twice as fast as making a new one.
    hasher.update(text.encode())
    return int.from_bytes(hasher.digest(), "little")


def row_content(row: Row) -> str:
    """Returns a row's text, or the roles, contents and tool calls of its turns as one string."""
    if row.messages is None:
        return row.text or ""
    return "\0".join(
        [f"{m['role']}\0{content_with_digests(m)}\0{m.get('tool_calls', '')}" for m in row.turns]
    )


def wording_digest(text: str) -> int:
    """Returns a hash of the text that ignores its case, its spacing and its Unicode form."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))
    return text_digest("".join(text.casefold().split()))


@lru_cache(maxsize=4096)
def _label_digest(text: str) -> int:
    """Remembers the hashes of short answers, because class labels occur again and again."""
    return wording_digest(text)


def _prompt_turns(row: Row) -> list[str]:
    """Returns the contents of the turns before a row's last answer, or else its plain text."""
    end = row.prompt_turns if row.rejected else -1
    return [*map(content_with_digests, (row.messages or [])[:end])] or [row.text or ""]


def prompt_digest(row: Row) -> int:
    """Returns the hash that places a preference pair or a GRPO prompt in the split."""
    return text_digest(" ".join(" \0 ".join(_prompt_turns(row)).casefold().split()))


def wording_digests(row: Row) -> tuple[int, int, int]:
    """Returns the hashes of a row's opening prompt, whole prompt and last answer.

    The opening prompt is the first user turn. If that has images, it is those alone, because
    questions about one picture are related. Plain text is its own prompt, and has no answer.
    """
    turns = _prompt_turns(row)
    prompt = wording_digest("\0".join(turns))
    if not row.messages:
        return prompt, prompt, 0
    opening = prompt
    if len(turns) > 1 or IMAGES in row.messages[0]:
        first = next((turn for turn in row.messages if turn["role"] == "user"), row.messages[0])
        digests = "\0".join(image.digest for _, image in first.get(IMAGES, ()))
        opening = wording_digest(digests or first["content"])
    last = row.messages[-1]
    answer = last["content"]
    if "tool_calls" in last:
        answer += str(last["tool_calls"])
    digest = _label_digest if len(answer) < 100 else wording_digest
    return opening, prompt, digest(answer)


def combined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns one hash for each pair of hashes."""
    return first * _LARGE_ODD_NUMBER + second


def as_held_out(hashes: np.ndarray) -> np.ndarray:
    """Returns other hashes for the same rows, which mark them as held out among trained ones."""
    return ~hashes


@dataclass(frozen=True)
class Wordings:
    """Three hashes of each row, which ignore case and spacing and cover more and more of it."""

    opening: np.ndarray
    """The first user turn, or the plain text."""
    prompt: np.ndarray
    """All turns before the last answer."""
    example: np.ndarray
    """The prompt with its answer, which for a preference pair is the chosen one."""

    def __getitem__(self, rows: np.ndarray) -> "Wordings":
        return Wordings(self.opening[rows], self.prompt[rows], self.example[rows])

    def all_hashes(self) -> np.ndarray:
        """Returns the distinct hashes of all three kinds."""
        return np.unique(np.concatenate([self.opening, self.prompt, self.example]))
