"""The built-in metrics that score one generated answer against its reference answer.

Each metric imports its libraries when it is called, so that importing this module stays fast.
"""

import re
from collections import Counter
from collections.abc import Callable
from fractions import Fraction

from runner.scoring.json_fields import parse_json

# These scripts put no space between words, so each of their characters counts as one word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# Matches a number such as 1,234.50, -$5 or 3/4, and captures its minus sign, digits and divisor.
_NUMBER = re.compile(
    r"((?<![\w)%])[-−])?[$€£]?"
    r"((?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,300})(?:\.\d{1,300})?|(?<![\w.])\.\d{1,300})"
    r"(?:/([1-9]\d{0,300}))?"
)


def _words(text: str) -> list[str]:
    """Splits the text into lowercase words, which are runs of letters and digits in any script."""
    import regex

    word = rf"(?V1)[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+"
    return regex.findall(word, text.lower())


def _f1(shared: int, answer: list[str], reference: list[str]) -> float:
    """Returns the F1 score of two lists of words that have `shared` words in common."""
    return 2 * shared / (len(answer) + len(reference)) if shared else 0.0


def exact_match(answer: str, reference: str, ignore_case: bool = False) -> float:
    if ignore_case:
        return float(answer.casefold() == reference.casefold())
    return float(answer == reference)


def _squad_words(text: str) -> list[str]:
    """Returns the text's lowercase words without punctuation, symbols and English articles."""
    import regex

    words = _words(regex.sub(r"[\p{P}\p{S}]", "", text))
    return [word for word in words if word not in ("a", "an", "the")]


def token_f1(answer: str, reference: str) -> float:
    """Returns SQuAD's F1 of the shared words, ignoring case, punctuation and English articles."""
    answer_words = _squad_words(answer)
    reference_words = _squad_words(reference)
    if answer_words == reference_words:
        return 1.0
    shared = (Counter(answer_words) & Counter(reference_words)).total()
    return _f1(shared, answer_words, reference_words)


def rouge_l(answer: str, reference: str) -> float:
    """Returns ROUGE-L, the F1 of the longest common subsequence of words.

    On ASCII text it equals the rouge-score package's result without stemming. That package drops
    all other letters, while this function keeps them.
    """
    from rapidfuzz.distance import LCSseq

    answer_words = _words(answer)
    reference_words = _words(reference)
    return _f1(LCSseq.similarity(answer_words, reference_words), answer_words, reference_words)


def chrf(answer: str, reference: str) -> float:
    """Returns sacreBLEU's sentence-level chrF, from 0 to 100."""
    from sacrebleu import sentence_chrf

    return sentence_chrf(answer, [reference]).score


def _last_number(text: str) -> Fraction | None:
    numbers = _NUMBER.findall(text)
    if not numbers:
        return None
    minus, digits, divisor = numbers[-1]
    value = Fraction(digits.replace(",", "")) / int(divisor or 1)
    return -value if minus else value


def number_match(answer: str, reference: str) -> float:
    """Returns 1 if the last numbers in the answer and in the reference are equal, and else 0."""
    expected = _last_number(reference)
    return float(expected is not None and _last_number(answer) == expected)


def valid_json(answer: str, reference: str) -> float:
    """Returns 1 if the whole answer is valid JSON, and else 0. The reference is ignored."""
    try:
        parse_json(answer)
    except ValueError:
        return 0.0
    return 1.0


BY_NAME: dict[str, Callable[..., float]] = {
    metric.__name__: metric
    for metric in (exact_match, token_f1, rouge_l, chrf, number_match, valid_json)
}
