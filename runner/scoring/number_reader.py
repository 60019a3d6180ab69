r"""Reads the numbers in a text, whether they are written as `-$1,234.50` or as `\frac{\pi}{2}`.

Nothing is passed to `eval` or to a computer algebra system, and every step is bounded, so a model's
answer can neither run code nor take long. A value that is too large to compute becomes NaN.
"""

import math
import operator
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction

import regex

Value = Fraction | float
"""A number's value. It is a float only if it is irrational, or NaN."""
_MOST_BITS = 10_000
_MOST_DIGITS = 1000
_DEEPEST_NESTING = 12

_SUPERSCRIPTS = re.compile("[⁻⁰¹²³⁴-⁹]+")
_VULGAR_FRACTIONS = re.compile("[¼-¾⅐-⅞]")
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\{,\}|,\\! ?|\u066c", ","),
        (r"\u066b", "."),
        (r"[−–—‐]", "-"),
        (r"\u2044", "/"),
        (r"(?<=\d)\u2019(?=\d)", "'"),
        (r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r" \1"),
        (r"\^\s?(?:\\circ|\{\\circ\})", "°"),
        (r"\\[,;: ()\[\]]|\\q?quad\b", " "),
        (r"\\(?:left|right|displaystyle)\b|\\!", ""),
        (r"\\([$%])", r"\1"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\(?:times|cdot)(?![a-z])|·", "×"),
        (r"\\pi(?![a-z])", "π"),
        (r"\\sqrt", "√"),
        (r"百分之([\d.]+)", r"\1%"),
        (r"[ \t]+", " "),
    ]
]

# A dash is a sign unless it follows a word or a number. Some scripts put no space before a sign.
_NO_SPACES = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
DASH_AS_SIGN = rf"(?<![[\w)}}%°π-]--[{_NO_SPACES}]])-"
_MINUS_WORD = r"(?<!\d ?)\b(?i:negative|minus) |[负負]|マイナス|零下"
_MINUS = rf"{DASH_AS_SIGN}|(?<=(?:^|[{{=$]) ?)- |{_MINUS_WORD}"
_START = regex.compile(rf"(?V1)(?P<minus>{_MINUS})?(?:\p{{Sc}} ?)?(?=[\d√π]|\.\d|\\frac|\(\d+/)")
# The digits in `cm^2`, `x_1` and `m2` are no numbers of their own.
_PART_OF_A_NAME = regex.compile(r"(?<=[A-Za-z)]\^\{?-?|[A-Za-z]_\{?)\d|(?<=\b[cmk]?m)[23]\b")
_GROUPED = r"[1-9]\d{0,2}"
_NUMERALS = {
    "comma": re.compile(rf"{_GROUPED}(?:,\d\d){{0,9}}(?:,\d{{3}})+(?:\.\d+)?(?!\d)"),
    "points": re.compile(rf"{_GROUPED}(?:(?:\.\d{{3}})+,\d+|(?:\.\d{{3}}){{2,}})(?!\d)"),
    "spaces": re.compile(rf"{_GROUPED}(?:[ ']\d{{3}})+(?:[.,]\d+)?(?![\d/])"),
    "decimal comma": re.compile(r"(?<!\d,)\d+,\d+(?![,.]?\d)"),
    "plain": re.compile(r"\d+(?:\.\d+)?|(?<![\w.])\.\d+"),
}
_ONE_POINT_GROUP = re.compile(rf"{_GROUPED}\.\d{{3}}(?![.,]?\d)")
_POWERS_OF_TEN = {
    "百": 2, "千": 3, "万": 4, "萬": 4, "만": 4, "百万": 6, "千万": 7, "亿": 8, "億": 8, "억": 8,
    "thousand": 3, "million": 6, "billion": 9, "trillion": 12,
}  # fmt: skip
_SCALE = rf" ?({'|'.join(sorted(_POWERS_OF_TEN, key=len, reverse=True))})(?![a-z米克瓦分])"
_PERCENT = r" ?(?:%|(?i:per ?cent)\b)"


@dataclass(frozen=True)
class Number:
    """A number, and where it stands in a text."""

    value: Value
    is_percent: bool
    start: int
    end: int


def normalized(text: str) -> str:
    """Returns the text with one spelling for digits, signs and LaTeX, which `numbers_in` needs."""
    text = _SUPERSCRIPTS.sub(r"^{\g<0>}", text)
    text = _VULGAR_FRACTIONS.sub(r" \g<0>", text)
    text = re.sub(r"，(?!\d{3}(?!\d))", ", ", text)
    text = unicodedata.normalize("NFKC", text)
    text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _computed(function: Callable[..., Value], *operands: Value) -> Value:
    """Returns the function's result, or NaN if it is undefined or too large."""
    try:
        value = function(*operands)
    except (ArithmeticError, ValueError):
        return math.nan
    if isinstance(value, Fraction):
        return value if _bits(value) <= _MOST_BITS else math.nan
    return value if math.isfinite(value) else math.nan


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _power(base: Value, exponent: Value) -> Value:
    if not (isinstance(base, Fraction) and isinstance(exponent, Fraction)):
        return math.nan if math.isnan(base + exponent) else math.pow(base, exponent)
    if exponent.denominator > 1:
        return math.pow(base, exponent)
    return base ** int(exponent) if abs(exponent) * _bits(base) <= _MOST_BITS else math.nan


def _root(radicand: Value, degree: Value) -> Value:
    if radicand < 0 and degree % 2 == 1:
        return -_power(-radicand, 1 / degree)
    return _power(radicand, 1 / degree)


class _NoNumber(Exception):
    """Raised where the text does not go on as a number."""


class _Reader:
    """A recursive-descent parser for one number, which starts at `position`."""

    def __init__(self, text: str, position: int, decimal_comma: bool) -> None:
        self.position = position
        self._text = text
        self._decimal_comma = decimal_comma
        self._depth = 0

    def take(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        """Moves past the pattern and returns its match, if the text goes on with it."""
        match = re.compile(pattern).match(self._text, self.position)
        if match:
            self.position = match.end()
        return match

    def _after(self, pattern: str, read: Callable[[], Value]) -> Value | None:
        """Returns the value that follows the pattern, or stays in place and returns None."""
        start = self.position
        try:
            if self.take(pattern):
                return read()
        except _NoNumber:
            self.position = start
        return None

    def sum(self, is_negative: bool) -> Value:
        r"""Reads a number such as `1 + \sqrt{2}`.

        Outside brackets, `3 + 4` is left as two numbers, or repeating a question would answer it.
        """
        value = -self._product() if is_negative else self._product()
        while True:
            start = self.position
            sign = self.take(r" ?([+-]) ?")
            term = self._after("", self._product) if sign else None
            if not sign or term is None or not self._may_compute(value, term):
                self.position = start
                return value
            value = _computed(operator.sub if sign[1] == "-" else operator.add, value, term)

    def _may_compute(self, *operands: Value) -> bool:
        return bool(self._depth) or any(isinstance(operand, float) for operand in operands)

    def _product(self) -> Value:
        value = self._power()
        times = r" ?[×*] ?" if self._depth else r" ?[×*x] ?(?=10\^|[√π])"
        while True:
            if (factor := self._after(rf"{times}| ?(?=[√π])", self._power)) is not None:
                value = _computed(operator.mul, value, factor)
            elif (divisor := self._after(r" ?/ ?", self._power)) is not None:
                value = _computed(operator.truediv, value, divisor)
            else:
                return value

    def _power(self) -> Value:
        value = self._atom()
        exponent = self._after(r"\^", lambda: self._nested(self._exponent))
        return value if exponent is None else _computed(_power, value, exponent)

    def _exponent(self) -> Value:
        return -self._power() if self.take("-") else self._power()

    def _nested(self, read: Callable[[], Value]) -> Value:
        if self._depth >= _DEEPEST_NESTING:
            raise _NoNumber
        self._depth += 1
        try:
            return read()
        finally:
            self._depth -= 1

    def _atom(self) -> Value:
        if self.take("π"):
            return math.pi
        if self.take(r"\\frac ?"):
            numerator = self._nested(self._argument)
            return _computed(operator.truediv, numerator, self._nested(self._argument))
        if root := self.take(r"√(?:\[(\d)\])? ?"):
            return _computed(_root, self._nested(self._atom), Fraction(root[1] or 2))
        if self.take(r"[{(] ?"):
            value = self._nested(lambda: self.sum(is_negative=bool(self.take("- ?"))))
            if not self.take(r" ?[})]"):
                raise _NoNumber
            return value
        return self._with_scale(self._mixed_number())

    def _argument(self) -> Value:
        r"""Reads an argument of `\frac`, which is one digit unless it is in braces."""
        digit = self.take(r" ?(\d)?")
        return Fraction(digit[1]) if digit and digit[1] else self._atom()

    def _mixed_number(self) -> Value:
        value = self._numeral()
        start = self.position
        is_whole = isinstance(value, Fraction) and value.denominator == 1
        fraction = r" (\d{1,3})/(\d{1,3})(?!\d)| ?\\frac(?:\{(\d{1,3})\}\{(\d{1,3})\}|(\d)(\d))"
        if is_whole and (match := self.take(fraction)):
            numerator, denominator = map(int, filter(None, match.groups()))
            if numerator < denominator:
                return value + Fraction(numerator, denominator)
        self.position = start
        return value

    def _with_scale(self, value: Value) -> Value:
        """Applies the word that may follow a numeral, as in `2 million` or `3万5000`."""
        scale = self.take(_SCALE)
        if not scale:
            return value
        value = _computed(operator.mul, value, Fraction(10 ** _POWERS_OF_TEN[scale[1]]))
        rest = self._after(r"(?=\d)", lambda: self._nested(self._atom))
        return value if rest is None else _computed(operator.add, value, rest)

    def _numeral(self) -> Value:
        digits = self._digits()
        value = Fraction(digits) if len(digits) <= _MOST_DIGITS else math.nan
        if exponent := self.take(r"[eE]([+-]?\d{1,9})\b"):
            return _computed(operator.mul, value, _power(Fraction(10), Fraction(exponent[1])))
        return value

    def _digits(self) -> str:
        """Reads a numeral, and returns it with a decimal point and without other separators."""
        if self._decimal_comma and (match := self.take(_ONE_POINT_GROUP)):
            return match[0].replace(".", "")
        if self._decimal_comma and (match := self.take(_NUMERALS["decimal comma"])):
            return match[0].replace(",", ".")
        for kind, pattern in _NUMERALS.items():
            if match := self.take(pattern):
                separators = {"comma": ",", "points": r"\."}.get(kind, "[ ']")
                return re.sub(separators, "", match[0]).replace(",", ".")
        raise _NoNumber


def numbers_in(text: str, decimal_comma: bool = False) -> Iterator[Number]:
    """Yields the numbers of a `normalized` text, in order.

    `decimal_comma` settles the two spellings that could mean either: `1,234` and `1.234`.
    """
    position = 0
    while start := _START.search(text, position):
        position = start.end() + 1
        if _PART_OF_A_NAME.match(text, start.end()):
            position = start.end() + len(regex.match(r"\d+", text, pos=start.end())[0])
            continue
        reader = _Reader(text, start.end(), decimal_comma)
        try:
            value = reader.sum(is_negative=bool(start["minus"]))
        except _NoNumber:
            continue
        is_percent = bool(reader.take(_PERCENT))
        position = reader.position
        yield Number(value, is_percent, start.start(), position)
