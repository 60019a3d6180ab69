"""Finds the number that a text gives as its result, and compares two of them for `number_match`."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction

from runner.scoring.number_reader import Number, Value, normalized, numbers_in

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
# GSM8K's `####`, unless it starts a Markdown heading, and the other ways to announce a result.
_MARKER = re.compile(
    r"####(?! ?\d+[.)] \w)(?= ?[^\w\n]{0,3}(?:\d|frac))|<answer>"
    r"|(?i:(?<!find the )(?<!get the )\banswer(?:\*\*)?(?: is\b(?! not\b)| ?[:=]))"
    r"|答案[是为為:]|答えは|答:|정답은"
)
_SENTENCE_END = re.compile(r"[.!?]\s|[\n。]|</answer>")
_CLAUSE_END = re.compile(r"[,;]\s|、|\b(?:because|since|as|which)\b")
_REMARK = re.compile(r"\((?=[^()]*(?<![\\a-z])[^\W\d_]{2})[^()]*\)")
_RANGE_JOINER = re.compile(r"[-~〜:至到/]| to ")
# A lone letter that touches the number, as in `2x`, is a variable unless it is a common unit.
_UNIT = re.compile(r"(?![a-fi-kn-rt-z]\b)(?:[^\W\d]|[ .$€£¥°/*~]|-(?=[a-z]{2})|\^\{?-?\d\}?)*")
_ROUNDING = 1e-12


def _last_box(text: str) -> str | None:
    r"""Returns the content of the last `\boxed{...}`, or None if there is none or it is cut off."""
    starts = [box.end() for box in _BOX.finditer(text)]
    if not starts:
        return None
    rest = text[starts[-1] :]
    depth = 1
    for brace in re.finditer("[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()].strip()
    return None


def _form_a_range(text: str, first: Number, second: Number) -> bool:
    is_change = text.endswith("from ", 0, first.start)  # "It rose from 3 to 5" has the result 5.
    return not is_change and bool(_RANGE_JOINER.fullmatch(text, first.end, second.start))


def _results_in(text: str, decimal_comma: bool) -> list[list[Number]]:
    """Returns the text's numbers. Those that form a range or a time, as `10-14` does, are one."""
    results: list[list[Number]] = []
    for number in numbers_in(text, decimal_comma):
        if results and _form_a_range(text, results[-1][-1], number):
            results[-1].append(number)
        else:
            results.append([number])
    return results


def _announced_clauses(text: str) -> Iterator[str]:
    """Yields the clause after each marker such as `The answer is`, starting with the last.

    A marker is passed over if it only opens a working, which goes on in further sentences.
    """
    for part in reversed(_MARKER.split(text)[1:]):
        sentence, *rest = _SENTENCE_END.split(part.lstrip(": *$\n"), maxsplit=1)
        clause = _without_remarks(_CLAUSE_END.split(sentence, maxsplit=1)[0])
        is_plain_result = "=" not in clause and re.match(r"\W*(?:\d|frac|π)", clause)
        if is_plain_result or not re.search(r"\d", "".join(rest)):
            yield clause.rpartition("=")[2]


def _without_remarks(text: str) -> str:
    """Drops remarks in parentheses, as in `5 (see step 2)`, unless only they have a number."""
    shorter = _REMARK.sub(" ", text)
    return shorter if re.search(r"\d", shorter) else text


def _boxed_result(box: str, decimal_comma: bool) -> list[Number]:
    """Returns the number that fills a box, apart from its unit. A formula or a list gives none."""
    box = box.rpartition("=")[2].strip()
    if bracketed := re.fullmatch(r"\(([^(),]*)\)|\{([^{},]*)\}", box):
        box = (bracketed[1] or bracketed[2] or "").strip()
    results = _results_in(box, decimal_comma)
    if len(results) != 1:
        return []
    (result,) = results
    is_alone = re.fullmatch(r"(?:[^\W\d]{2,}+|[ :+*$≈])*+", box[: result[0].start])
    return result if is_alone and _UNIT.fullmatch(box, result[-1].end) else []


def _are_alternatives(text: str, results: list[list[Number]]) -> bool:
    """Returns whether two results are a guess such as `3 or 4`, and not `1/2 or 50%`."""
    if len(results) < 2:
        return False
    first, second = results[0][-1], results[1][0]
    return text[first.end : second.start] == " or " and not _are_equal(first, second, 0.01)


def final_number(text: str, decimal_comma: bool) -> list[Number]:
    """Returns the result of a `normalized` text: one number, the parts of a range, or nothing."""
    if box := _last_box(text):
        return _boxed_result(box, decimal_comma)
    for clause in _announced_clauses(text):
        if results := _results_in(clause, decimal_comma):
            return [] if _are_alternatives(clause, results[:2]) else results[0]
    text = _without_remarks(text)
    results = _results_in(text, decimal_comma)
    return results[-1] if results and not _are_alternatives(text, results[-2:]) else []


def _are_close(ours: Value, theirs: Value, tolerance: float) -> bool:
    if isinstance(ours, Fraction) and isinstance(theirs, Fraction):
        return abs(ours - theirs) <= Fraction(str(tolerance)) * abs(theirs)
    with suppress(OverflowError):
        return math.fabs(ours - theirs) <= max(tolerance, _ROUNDING) * math.fabs(theirs)
    return False


def _are_equal(ours: Number, theirs: Number, tolerance: float) -> bool:
    """Compares two numbers. If only one is a percentage, 50% equals both 50 and 0.5."""
    if _are_close(ours.value, theirs.value, tolerance):
        return True
    our_share, their_share = (
        number.value / 100 if number.is_percent else number.value for number in (ours, theirs)
    )
    return _are_close(our_share, their_share, tolerance)


def _formula(text: str) -> str:
    """Returns the text without dollar signs, and without spaces other than between digits."""
    return re.sub(r"(?<!\d)\s|\s(?!\d)|\$", "", text)


def have_same_result(answer: str, reference: str, tolerance: float, decimal_comma: bool) -> bool:
    """Returns whether the answer's final number is the reference's, within a relative tolerance."""
    answer, reference = normalized(answer), normalized(reference)
    box = _last_box(answer) or ""
    if re.search(r"\d", box) and _formula(box) == _formula(_last_box(reference) or reference):
        return True
    ours = final_number(answer, decimal_comma)
    theirs = final_number(reference, decimal_comma)
    if len(theirs) == 1:
        ours = ours[-1:]
    if not theirs or len(ours) != len(theirs):
        return False
    return all(_are_equal(*pair, tolerance) for pair in zip(ours, theirs, strict=True))
