"""`number_match` on the ways in which models and data sets write a result."""

import time
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.scoring.text_metrics import number_match

# Each answer matches the first reference, and not the second.
CASES = [
    (r"\boxed{\frac{2}{7}}", "2/7", r"\frac{3}{7}"),
    (r"so $\dfrac{3}{4}$.", "0.75", "4"),
    (r"\boxed{\frac34}", r"$\tfrac{6}{8}$", "34"),
    (r"\boxed{-\frac{1}{2}}", r"\frac{-1}{2}", "1/2"),
    (r"\boxed{2\frac{1}{2}}", "2.5", "1"),
    ("2 1/2 cups", "2½", "1/2"),
    ("-1 1/2", "-1.5", "-0.5"),
    ("3 / 4", "¾", "4"),
    (r"\boxed{81} m^2", "81", "64 m^2"),
    ("81 m²", r"\boxed{81\text{ m}^2}", "2"),
    (r"9.8 m/s^{2}", r"\boxed{9.8\,\mathrm{m/s^2}}", "2"),
    ("12 cm2", "12", "2"),
    (r"\boxed{4}, after 2 tries", "4", "2"),
    (r"\boxed{1}, no: \boxed{4}", "4", "1"),
    (r"\boxed{x = 4}", "4", "-4"),
    (r"\boxed{\textbf{4}}", "4.00", "40"),
    (r"\boxed{90^\circ}", "90°", "9"),
    (r"\boxed{3{,}500}", "Add them.\n#### 3,500", "500"),
    (r"\boxed{21,\!000}", "21000", "0"),
    (r"\boxed{21\,000}", "21'000", "21"),
    ("1\u202f234\u202f567", "1.234.567", "567"),
    ("12,34,567", "1234567", "567"),
    ("1.234,5 €", "1234.5", "5"),
    ("3,14", "3.14", "14"),
    ("0,125", "1/8", "125"),
    (r"\boxed{2{,}5}", "2.5", "25"),
    (r"\boxed{-\$8}", "-8", "8"),
    (r"\boxed{- 8}", "$-8", "8"),
    ("-₹8", "negative 8", "8"),
    ("It is –8.", "-8", "8"),
    ("10 minus 8", "8", "-8"),
    ("Results:\n- 8", "8", "-8"),
    ("COVID-19", "19", "-19"),
    ("结果是-8", "-8", "8"),
    ("答えは－８です", "负8", "8"),
    ("정답은-8입니다", "-8", "8"),
    ("有3个，4个", "4", "3.4"),
    ("3，4", "4", "3.4"),
    ("3万5000元", "35000", "5000"),
    ("5千克", "5", "5000"),
    ("$1.5 million", "1,500,000", "1.5"),
    ("٤٢", "42", "24"),
    (r"\boxed{25\%}", "0.25", "2.5"),
    ("25 percent", "25", "0.25%"),
    ("0.25", "25%", "25"),
    ("1.5e3", r"1.5 \times 10^{3}", "3"),
    ("2×10⁻³", "0.002", "-3"),
    ("2^10", "1024", "10"),
    (r"\boxed{2\sqrt{2}}", r"\sqrt{8}", r"3\sqrt{2}"),
    (r"\boxed{\frac{1+\sqrt{5}}{2}}", r"\frac12 + \frac{\sqrt5}{2}", "2"),
    (r"\boxed{\sqrt[3]{-8}}", "-2", "8"),
    (r"\frac{\pi}{2}", "π/2", "2"),
    ("0.0000001", "1e-7", "0.0000002"),
    ("12345678901234567891", "12,345,678,901,234,567,891", "12345678901234567890"),
    ("pages 10-14", "10 to 14", "12-14"),
    (r"\boxed{10-14}", "10–14", "-4"),
    ("10-14", "14", "-14"),
    ("5", "It rose from 3 to 5.", "3-5"),
    (r"\boxed{\left(-\frac{1}{2}\right)}", "-0.5", "2"),
    (r"\boxed{9~\text{cm}}", "9", "-9"),
    ("百分之50", "0.5", "5"),
    ("at 3:30", "3:30", "4:30"),
    ("The answer is 6, in 2 steps.", "6", "2"),
    ("**Answer:** 6 (that is 2 each)", "6", "2"),
    ("The answer is 2 + 4 = 6 because 6 - 4 = 2", "6", "2"),
    ("The final answer is:\n$$-6$$\nI used 2 steps.", "-6", "2"),
    ("<answer>\n6\n</answer> 2", "6", "2"),
    ("Answer: She has 2 hens. Each lays 3, so she gets 6.", "6", "2"),
    ("Answer: 1 + 1 = 2 hens.\n2 * 3 = 6 eggs", "6", "2"),
    ("The answer is about 6, from 2 hens.", "6", "2"),
    ("It is 6 (see step 2).", "6", "2"),
    ("It is six (6 apples)", "6", "2"),
    ("#### 6\nThat took 2 steps.", "2 + 4 = <<2+4=6>>6\n#### 6", "2"),
    ("#### 1. Add\nWe get 6.", "6", "1"),
    (r"\boxed{x^2 + 1}", "$x^2+1$", "1"),
    (r"\boxed{(1, 2)}", r"\boxed{(1,  2)}", "2"),
    (r"\boxed{2x}", "2x", "2"),
    (r"\boxed{3+4}", "3 + 4", "7"),
    ("23 * 17", "17", "391"),
]


@pytest.mark.parametrize(("answer", "right", "wrong"), CASES)
def test_an_answer_matches_its_value_and_no_other(answer, right, wrong):
    assert (number_match(answer, right), number_match(answer, wrong)) == (1, 0)


@given(
    st.integers(-(10**12), 10**12),
    st.integers(1, 999),
    st.sampled_from(
        ["{}", "So it is {}.", r"$\boxed{{{}}}$ in 2 steps", "共{}个", "1 + 2\n#### {}"]
    ),
)
def test_every_spelling_of_a_number_matches(whole, divisor, frame):
    grouped = f"{whole:,}"
    for separator in ("", ",", "{,}", r",\!", r"\,", " "):
        answer = frame.format(grouped.replace(",", separator))
        assert (number_match(answer, str(whole)), number_match(answer, str(whole + 1))) == (1, 0)
    fraction = frame.format(rf"\frac{{{whole}}}{{{divisor}}}")
    assert number_match(fraction, str(Fraction(whole, divisor))) == 1
    assert number_match(fraction, str(Fraction(whole + 1, divisor))) == 0


def test_args_allow_an_error_and_settle_the_comma():
    assert [number_match(each, "100", tolerance=0.03) for each in ("97", "103", "104")] == [1, 1, 0]
    assert number_match("3.1416", r"\pi", tolerance=1e-4) == 1
    assert number_match("1,250", "1.25", decimal_comma=True) == 1
    assert number_match("1.250", "1250", decimal_comma=True) == 1


PIECES = [*"0129{}()^-+/.,%e $√π万=", r"\frac", r"\boxed{", "9" * 400, "answer is ", "####"]


@given(*[st.lists(st.sampled_from(PIECES), max_size=25).map("".join)] * 2)
def test_no_text_raises(answer, reference):
    assert number_match(answer, reference) in (0, 1)


@pytest.mark.parametrize(
    "answer",
    [
        "9^9^9^9",
        r"\boxed{9^{9^{9^9}}}",
        "1e999999999",
        "1/0",
        "9^" * 2000 + "9",
        r"\frac{" * 2000,
        "√" * 2000,
        "2^{2+" * 1000,
        "1+(" * 2000,
        "1," * 5000,
        "(ab" * 5000,
        "answer is " * 2000,
        r"\boxed{" + "ab" * 5000 + "-1x}",
    ],
    ids=lambda answer: answer[:12],
)
def test_a_degenerate_answer_is_wrong_at_once(answer):
    began = time.process_time()
    assert number_match(answer, "5") == 0
    assert time.process_time() - began < 3


@pytest.mark.parametrize(
    ("said", "right", "wrong"),
    [
        ("The answer is not 5, it is 6.", ["6"], ["5"]),
        ("To find the answer: first take 3 and 4, giving 7", ["7"], ["3"]),
        ("The answer is 3 or 4", [], ["3", "4"]),
        ("Maybe 3 or 4.", [], ["3", "4"]),
        ("The answer is 1/2 or 50%.", ["0.5"], ["2"]),
    ],
)
def test_a_denial_a_guess_or_a_working_announces_no_result(said, right, wrong):
    assert [wanted for wanted in right + wrong if number_match(said, wanted)] == right
