"""Counts the leaf fields that a JSON answer shares with its reference, for `json_f1`."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

Path = tuple[str | int | None, ...]
"""The keys and list indices that lead to a leaf. None stands for any item of a list."""
_DEEPEST_NESTING = 100


def _refuse_constant(constant: str) -> NoReturn:
    """Rejects NaN and Infinity, which Python's parser accepts although they are not valid JSON."""
    raise ValueError(f"JSON has no {constant}")


def parse_json(text: str) -> Any:
    """Returns the value of a text that is JSON as a whole, or raises `ValueError`."""
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _plain(value: Any, ordered_lists: bool, ignore_null: bool, depth: int) -> Any:
    """Returns the value with each ordered list as a dict by index, and without ignored nulls."""
    if not isinstance(value, dict | list):
        return value
    if depth >= _DEEPEST_NESTING:
        raise ValueError(f"it is nested over {_DEEPEST_NESTING} levels deep")
    children = {
        key: _plain(child, ordered_lists, ignore_null, depth + 1)
        for key, child in (value.items() if isinstance(value, dict) else enumerate(value))
        if not (ignore_null and child is None)
    }
    return children if ordered_lists or isinstance(value, dict) else list(children.values())


def read_fields(text: str, ordered_lists: bool = False, ignore_null: bool = False) -> Any:
    """Returns a JSON text as the tree that `json_f1` compares, or raises `ValueError`."""
    value = parse_json(text)
    return {} if ignore_null and value is None else _plain(value, ordered_lists, ignore_null, 0)


def _leaves(value: Any, path: Path) -> Iterator[Path]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _leaves(child, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, (*path, None))
    else:
        yield path


def _identity(value: Any) -> Any:
    """Returns a hashable value that is equal for two trees whose fields all match."""
    if isinstance(value, dict):
        return "object", frozenset((key, _identity(child)) for key, child in value.items())
    if isinstance(value, list):
        return "list", frozenset(Counter(map(_identity, value)).items())
    return isinstance(value, bool), value  # Python holds True equal to 1.


def _matches(answer: Any, reference: Any, path: Path) -> list[Path]:
    """Returns the path of each leaf that both trees have with the same value."""
    if isinstance(answer, dict) and isinstance(reference, dict):
        return [
            leaf
            for key, child in reference.items()
            if key in answer
            for leaf in _matches(answer[key], child, (*path, key))
        ]
    if isinstance(answer, list) and isinstance(reference, list):
        return _item_matches(answer, reference, (*path, None))
    return [path] if _identity(answer) == _identity(reference) else []


def _item_matches(answers: list[Any], references: list[Any], path: Path) -> list[Path]:
    """Pairs the items of two lists so that the most leaves match, and returns those leaves."""
    equal = Counter(map(_identity, answers)) & Counter(map(_identity, references))
    paired, answers_left = _split_off(answers, equal)
    _, references_left = _split_off(references, equal)
    matches = [leaf for item in paired for leaf in _leaves(item, path)]
    if answers_left and references_left:
        from scipy.optimize import linear_sum_assignment

        table = [[_matches(one, other, path) for other in references_left] for one in answers_left]
        sizes = np.array([list(map(len, row)) for row in table])
        for row, column in zip(*linear_sum_assignment(sizes, maximize=True), strict=True):
            matches += table[row][column]
    return matches


def _split_off(items: list[Any], equal: Counter[Any]) -> tuple[list[Any], list[Any]]:
    """Returns the items that `equal` counts, and the other items that could match in part."""
    wanted = equal.copy()
    paired, left = [], []
    for item in items:
        identity = _identity(item)
        if wanted[identity]:
            wanted[identity] -= 1
            paired.append(item)
        elif isinstance(item, dict | list):
            left.append(item)
    return paired, left


@dataclass
class FieldCounts:
    """How many leaves the answers and the references have at each path, and how many match."""

    matched: Counter[Path] = field(default_factory=Counter)
    predicted: Counter[Path] = field(default_factory=Counter)
    expected: Counter[Path] = field(default_factory=Counter)
    unreadable: int = 0
    """The number of answers that are not JSON. They predict no field."""

    def add(self, answer: str, reference: str, **options: bool) -> None:
        """Counts the fields of one row. `options` are those of `read_fields`."""
        expected = read_fields(reference, **options)
        self.expected.update(_leaves(expected, ()))
        try:
            predicted = read_fields(answer, **options)
        except ValueError:
            self.unreadable += 1
            return
        self.predicted.update(_leaves(predicted, ()))
        self.matched.update(_matches(predicted, expected, ()))

    @property
    def sums(self) -> list[float]:
        """The numerator and the denominator of the F1, which both add up over rows."""
        return [2 * self.matched.total(), self.predicted.total() + self.expected.total()]

    @property
    def f1(self) -> float:
        """The F1 of the counted fields. If there are none, it is 1 for answers that are JSON."""
        twice_matched, total = self.sums
        return twice_matched / total if total else float(not self.unreadable)


def path_text(path: Path) -> str:
    """Returns a path as in `items[].name`. A key that could be misread is put in quotes."""
    text = ""
    for part in path:
        if not isinstance(part, str):
            text += "[]" if part is None else f"[{part}]"
        elif part and not set(part) & set('.[]"'):
            text += f".{part}"
        else:
            text += f".{json.dumps(part, ensure_ascii=False)}"
    return text.removeprefix(".") or "(the whole answer)"
