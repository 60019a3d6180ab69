"""The built-in metrics that score one generated answer against its reference answer.

Each metric imports its libraries when it is called, so that importing this module stays fast.
"""

from collections import Counter
from collections.abc import Callable

from runner.scoring.json_fields import parse_json

# These scripts put no space between words, so each of their characters counts as one word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_ARTICLES = ("a", "an", "the")
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]"


def _words(text: str) -> list[str]:
    """Splits the text into lowercase words, which are runs of letters and digits in any script."""
    import regex

    return regex.findall(rf"(?V1)[{_UNSPACED}]|{_LETTER}+", text.lower())


def _f1(shared: int, answer: list[str], reference: list[str]) -> float:
    """Returns the F1 score of two lists of words that have `shared` words in common."""
    return 2 * shared / (len(answer) + len(reference)) if shared else 0.0


def exact_match(answer: str, reference: str, ignore_case: bool = False) -> float:
    if ignore_case:
        return float(answer.casefold() == reference.casefold())
    return float(answer == reference)


def _squad_words(text: str) -> list[str]:
    """Returns the text's lowercase words without punctuation, as SQuAD's script does.

    Unlike there, a number keeps its sign and the marks between its digits, apart from commas that
    separate thousands. A symbol outside ASCII, such as an emoji, is a word of its own.
    """
    import regex

    from runner.scoring.number_reader import DASH_AS_SIGN

    text = text.lower().replace("−", "-").replace("–", "-").replace("\ufe0f", "")
    text = regex.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)
    in_number = rf"{DASH_AS_SIGN}(?=\$?\.?\d)|(?<=\d)[.,:/^-](?=\d)|(?<![\w.])\.(?=\d)"
    text = regex.sub(rf"(?V1)({in_number})|[\p{{P}}[\p{{S}}&&\p{{ASCII}}]]", r"\1", text)
    return regex.findall(rf"(?V1)[{_UNSPACED}]|(?:{_LETTER}|[.,:/^-])+|(?=\p{{S}})\X", text)


def token_f1(answer: str, reference: str) -> float:
    """Returns SQuAD's F1 of the shared words, ignoring case, punctuation and English articles.

    If that leaves neither text a word, as with `A` or `>`, what was ignored must be equal.
    """
    all_words = _squad_words(answer), _squad_words(reference)
    if not any(all_words):
        return float(answer.split() == reference.split())
    ours, theirs = ([word for word in words if word not in _ARTICLES] for words in all_words)
    if not (ours or theirs):
        return float(all_words[0] == all_words[1])
    return _f1((Counter(ours) & Counter(theirs)).total(), ours, theirs)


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


def number_match(
    answer: str, reference: str, tolerance: float = 0.0, decimal_comma: bool = False
) -> float:
    """Returns 1 if the answer and the reference give the same number as their result, else 0."""
    from runner.scoring.final_number import have_same_result

    return float(have_same_result(answer, reference, tolerance, decimal_comma))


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
