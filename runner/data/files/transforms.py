"""Applies the user's `data.transform` function to the records of a data source."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from itertools import islice
from typing import Any

from runner.config.sources import Transform
from runner.config.user_code import import_target, require_callable
from runner.data.files.in_memory import to_builtin
from runner.data.files.records import BadRow, Note, Record, Records
from runner.errors import first_line, prefix_errors
from runner.system.console import count, log

_RECORDS_AT_A_TIME = 256


class Transformed(dict[str, Any]):
    """A record that the user's function has returned, which remembers where it came from."""

    __slots__ = ("has_siblings", "original")
    original: Any
    """The record as the file holds it."""
    has_siblings: bool
    """Whether the function has made further records from the same one."""


def as_in_file(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns a record's fields for `--out`: those of its file, and any that a transform added.

    A field that the transform has changed keeps its first value, so that the written file can be
    transformed again.
    """
    if not isinstance(fields, Transformed) or not isinstance(fields.original, dict):
        return fields
    return fields.original | {key: fields[key] for key in fields if key not in fields.original}


class Transformer:
    """Runs a transform over one reading of a source, such that every reading gives the same rows.

    The data is read several times, and the held-out split depends on the rows. Each reading
    therefore imports the user's module afresh, and seeds the global random generators for it.
    """

    def __init__(self, transform: Transform, note: Note) -> None:
        import numpy as np

        self._target = transform["_target_"]
        self._args = transform.get("args", {})
        self._note = note
        self._python_state = random.Random(0).getstate()
        self._numpy_state: Any = np.random.RandomState(0).get_state()
        with self._isolated(), prefix_errors(f"data.transform: {self._target}"):
            self._function: Callable[..., Any] = import_target(self._target, afresh=True)
            require_callable(self._function, "a record", {}, **self._args)

    def _swap_random_states(self) -> None:
        import numpy as np

        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.setstate(self._python_state)
        np.random.set_state(self._numpy_state)
        self._python_state, self._numpy_state = python_state, numpy_state

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Gives the user's code random states of its own, and keeps its prints out of stdout."""
        self._swap_random_states()
        try:
            with redirect_stdout(sys.stderr):
                yield
        finally:
            self._swap_random_states()

    def apply(self, path: str, records: Records) -> Records:
        """Yields what the function makes of a file's records, and notes how many it leaves out."""
        left_out = 0
        while batch := list(islice(records, _RECORDS_AT_A_TIME)):
            with self._isolated():
                results = list(map(self._results_of, batch))
            left_out += results.count([])
            for result in results:
                yield from result
        if left_out:
            self._note(f"{path}: data.transform returned nothing for {count(left_out, 'row')}.")

    def _results_of(self, record: Record | BadRow) -> list[Record | BadRow]:
        if isinstance(record, BadRow):
            return [record]
        place, original = record
        name = f"the transform {self._target}"
        try:
            result = self._function(_copy_of(original), **self._args)
            items = list(result) if isinstance(result, list | tuple | Iterator) else [result]
        except (Exception, SystemExit) as error:
            log.debug("The transform raised", exc_info=True)
            return [BadRow(place, f"{name} raised {type(error).__name__}: {first_line(error)}")]
        items = [item for item in items if item is not None]
        results: list[Record | BadRow] = []
        for item in items:
            if not isinstance(item, Mapping):
                return [BadRow(place, f"{name} returned {item!r:.60}, which is no dict of fields")]
            try:
                fields = Transformed(to_builtin(item))
            except RecursionError:
                return [BadRow(place, f"{name} returned a value that is nested too deeply")]
            fields.original = original
            fields.has_siblings = len(items) > 1
            results.append((place, fields))
        return results


def _copy_of(value: Any) -> Any:
    """Copies a record, as the function may change it. This is far faster than `deepcopy`."""
    if type(value) is dict:
        return {key: _copy_of(item) for key, item in value.items()}
    return list(map(_copy_of, value)) if type(value) is list else value
