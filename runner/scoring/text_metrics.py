"""The built-in scores of one answer against its reference. Libraries are imported on use."""

import json
import re
from collections import Counter
from collections.abc import Callable
from fractions import Fraction
from typing import NoReturn

# These scripts put no space between words, so each character counts as one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_NUMBER = re.compile(
    r"((?<![\w)%])[-−])?[$€£]?"
    r"((?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,300})(?:\.\d{1,300})?|(?<![\w.])\.\d{1,300})"
    r"(?:/([1-9]\d{0,300}))?"
)


def _words(text: str) -> list[str]:
    import regex

    word = rf"(?V1)[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+"
    return regex.findall(word, text.lower())


def _f1(shared: int, answer: list[str], reference: list[str]) -> float:
    return 2 * shared / (len(answer) + len(reference)) if shared else 0.0


def exact_match(answer: str, reference: str) -> float:
    return float(answer == reference)


def token_f1(answer: str, reference: str) -> float:
    """SQuAD's: the words that both have, without punctuation and English articles."""
    import regex

    ours, theirs = (
        [
            word
            for word in _words(regex.sub(r"[\p{P}\p{S}]", "", text))
            if word not in ("a", "an", "the")
        ]
        for text in (answer, reference)
    )
    return 1.0 if ours == theirs else _f1((Counter(ours) & Counter(theirs)).total(), ours, theirs)


def rouge_l(answer: str, reference: str) -> float:
    """As the rouge-score package without stemming. That one drops every letter beyond ASCII."""
    from rapidfuzz.distance import LCSseq

    ours, theirs = _words(answer), _words(reference)
    return _f1(LCSseq.similarity(ours, theirs), ours, theirs)


def chrf(answer: str, reference: str) -> float:
    from sacrebleu import sentence_chrf

    return sentence_chrf(answer, [reference]).score


def _last_number(text: str) -> Fraction | None:
    for minus, digits, divisor in _NUMBER.findall(text)[-1:]:
        return Fraction("-" * bool(minus) + digits.replace(",", "")) / int(divisor or 1)
    return None


def number_match(answer: str, reference: str) -> float:
    wanted = _last_number(reference)
    return float(wanted is not None and _last_number(answer) == wanted)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


def valid_json(answer: str, reference: str) -> float:
    try:
        json.loads(answer, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return 0.0
    return 1.0


BY_NAME: dict[str, Callable[[str, str], float]] = {
    each.__name__: each for each in (exact_match, token_f1, rouge_l, chrf, number_match, valid_json)
}
