"""Each metric against its usual implementation."""

import re
import string
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.scoring.intervals import score
from runner.scoring.metrics import metric_named

from support.metric_rows import EXACT, F1, reference_library, rows_for


def of(name, answer, reference):
    return score(metric_named(name), rows_for(name, [(answer, reference)]))


@pytest.fixture(scope="module")
def sklearn():
    return reference_library("sklearn.metrics")


@pytest.fixture(scope="module")
def rouge():
    return reference_library("rouge_score.rouge_scorer").RougeScorer(["rougeL"])


@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "b", "7", "007", ""]), st.sampled_from("abc7")), min_size=1
    )
)
def test_accuracy_and_macro_f1_are_scikit_learns(sklearn, pairs):
    said, wanted = zip(*pairs, strict=True)
    assert score(EXACT, rows_for("exact_match", pairs)) == pytest.approx(
        sklearn.accuracy_score(wanted, said)
    )
    assert score(F1, rows_for("macro_f1", pairs)) == pytest.approx(
        sklearn.f1_score(wanted, said, average="macro")
    )


@given(*[st.text("abAB1 _,.'-\n", max_size=30)] * 2)
def test_rouge_l_is_rouge_scores_on_ascii(rouge, answer, reference):
    assert of("rouge_l", answer, reference) == pytest.approx(
        rouge.score(reference, answer)["rougeL"].fmeasure
    )


def squad_words(text):
    text = "".join(each for each in text.lower() if each not in string.punctuation)
    return Counter(re.sub(r"\b(a|an|the)\b", " ", text).split())


@given(*[st.text("abnAB _,.'-$+\n", max_size=30).map(lambda text: text + " 7")] * 2)
def test_token_f1_is_squads_on_ascii_words(answer, reference):
    ours, theirs = squad_words(answer), squad_words(reference)
    expected = 2 * (ours & theirs).total() / (ours + theirs).total()
    assert of("token_f1", answer, reference) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "answer", "reference", "expected"),
    [
        ("exact_match", "Paris", "paris", 0),
        ("token_f1", "The Eiffel Tower!", "eiffel tower", 1),
        ("token_f1", "red red fox", "a red owl", 0.4),
        ("token_f1", "don't", "dont", 1),
        ("token_f1", "", "fox", 0),
        ("token_f1", "北京大学", "北京", 2 / 3),
        ("token_f1", "3.5 kg", "35 kg", 0.5),
        ("token_f1", "-7", "7", 0),
        ("token_f1", "−7", "-7.", 1),
        ("token_f1", "-$7", "$7", 0),
        ("token_f1", "气温-7", "气温7", 2 / 3),
        ("token_f1", ".5", "5", 0),
        ("token_f1", "1/2", "12", 0),
        ("token_f1", "10-14", "1014", 0),
        ("token_f1", "$1,000.", "1000", 1),
        ("token_f1", "covid-19", "COVID19", 1),
        ("token_f1", "✅", "❌", 0),
        ("token_f1", "good ❤️", "good❤", 1),
        ("token_f1", "good 👍🏽", "good 👎🏽", 0.5),
        ("token_f1", ">", "<", 0),
        ("token_f1", ">", ">", 1),
        ("token_f1", "", "A", 0),
        ("token_f1", "a.", "A", 1),
        ("rouge_l", "кот спит дома", "кот дома", 0.8),
        ("rouge_l", "नमस्ते दुनिया", "नमस्ते", 2 / 3),
        ("chrf", "the fox", "the fox", 100),
        ("chrf", "ab", "abc", 100 * 5 * (7 / 12) / (4 + 7 / 12)),
        ("number_match", "So 3 + 4 gives $1,234.50.", "blah\n#### 1234.5", 1),
        ("number_match", "It is 10-5", "5", 1),
        ("number_match", "It is -5", "5", 0),
        ("number_match", "−5 degrees", "-5", 1),
        ("number_match", "3/4", "0.75", 1),
        ("number_match", "about .5", "0.50", 1),
        ("number_match", "1,2,3", "3", 1),
        ("number_match", "none", "none", 0),
        ("number_match", "9" * 9000, "9", 0),
        ("valid_json", '{"a": [1, null]}', "", 1),
        ("valid_json", "{'a': 1}", "", 0),
        ("valid_json", "NaN", "", 0),
        ("valid_json", "[" * 100_000, "", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_known_values(name, answer, reference, expected):
    assert of(name, answer, reference) == pytest.approx(expected)
