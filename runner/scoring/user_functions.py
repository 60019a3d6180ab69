"""Calls a user's metric or reward function, which takes `(answer, row)` or has TRL's signature."""

import asyncio
import copy
import functools
import inspect
import math
import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from runner.config.user_code import import_target
from runner.data.rows.row import Message
from runner.errors import UserError, did_you_mean, first_line, prefix_errors
from runner.scoring.scored_answer import Prediction
from runner.system.console import log, warn_once

_REASONING = "reasoning"
# A function with one of these parameters has TRL's signature, and scores many answers in one call.
_TRL_LISTS = ("prompts", "completions", "completion_ids")
_TRL_ARGUMENTS = (*_TRL_LISTS, "trainer_state", "log_extra", "log_metric")


class MetricFailed(UserError):
    """Raised when a user's metric or reward function fails on a row or returns no finite number."""


@dataclass(frozen=True)
class TrainingProgress:
    """The part of transformers' `TrainerState` that a function with TRL's signature receives."""

    global_step: int
    max_steps: int


AFTER_TRAINING = TrainingProgress(10**9, 10**9)
"""The progress at which held-out rows are scored, so that a reward with a schedule stays fixed."""


@dataclass
class UserFunction:
    """A metric or reward function, imported and checked against the `args` of its recipe entry."""

    target: str
    args: dict[str, Any]
    recipe_key: str
    _function: Callable[..., Any] = field(init=False)
    _signature: inspect.Signature | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        with prefix_errors(self._place):
            self._function = import_target(self.target)
        if not callable(self._function):
            raise UserError(f"{self._place} is no function of (answer, row).")
        with suppress(ValueError):  # Some built-in functions have no signature.
            self._signature = inspect.signature(self._function)
        self._check_args()
        if not self.has_trl_signature:
            self._check_row_signature()
            self._warn_of_hidden_reasoning()

    @property
    def _place(self) -> str:
        return f"{self.recipe_key}: {self.target}"

    def _parameters(self, *kinds: Any) -> list[inspect.Parameter]:
        parameters = self._signature.parameters.values() if self._signature else ()
        return [parameter for parameter in parameters if parameter.kind in kinds]

    @functools.cached_property
    def _keywords(self) -> dict[str, bool]:
        """Maps each parameter that can be passed by its name to whether it is required."""
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        return {each.name: each.default is each.empty for each in self._parameters(*kinds)}

    @functools.cached_property
    def _takes_any_keyword(self) -> bool:
        return bool(self._parameters(inspect.Parameter.VAR_KEYWORD))

    @property
    def has_trl_signature(self) -> bool:
        """Whether the function takes lists by keyword, as TRL's `GRPOTrainer` passes them."""
        if self._parameters(inspect.Parameter.POSITIONAL_ONLY):
            return False
        return any(name in self._keywords for name in _TRL_LISTS)

    def _check_args(self) -> None:
        """Refuses `args` that the function does not have, or that the runner passes itself."""
        if not self._signature:
            return
        if self.has_trl_signature:
            passed = [*_TRL_ARGUMENTS, _REASONING]
        else:
            positional = list(self._signature.parameters)[:2]
            passed = [*(name for name in positional if name in self._keywords), _REASONING]
        for name in self.args:
            if name in passed:
                raise UserError(f"{self._place}: args cannot set {name}, which the runner passes.")
            if name in self._keywords or self._reads_from_kwargs(name):
                continue
            free = [keyword for keyword in self._keywords if keyword not in passed]
            raise UserError(
                f"{self._place} has no parameter {name}, which args sets.{did_you_mean(name, free)}"
            )

    def _reads_from_kwargs(self, name: str) -> bool:
        """Returns whether the function may take this argument out of its `**kwargs`.

        TRL's signature always has those, for the data's columns, and they would swallow a typo.
        """
        if self.has_trl_signature and self._source and name not in re.findall(r"\w+", self._source):
            return False
        return self._takes_any_keyword

    @functools.cached_property
    def _source(self) -> str:
        """The function's code and the global values that it names, if these can be found."""
        with suppress(TypeError, OSError):
            constants = inspect.getclosurevars(self._function).globals.values()
            texts = [str(each) for each in constants if isinstance(each, str | re.Pattern)]
            return "\n".join([inspect.getsource(self._function), *texts])
        return ""

    def _check_row_signature(self) -> None:
        if not self._signature:
            return
        try:
            self._signature.bind("answer", {}, **self._row_keywords(""))
        except TypeError as error:
            raise UserError(
                f"{self._place} is no function of (answer, row), nor of TRL's "
                f"(prompts, completions, **kwargs): {error}. Set further parameters in `args`."
            ) from None

    def _warn_of_hidden_reasoning(self) -> None:
        """Warns if the function looks for `<think>` tags, which its `answer` never starts with."""
        if "think>" in self._source and not self._takes_reasoning:
            warn_once(
                f"{self._place} looks for <think> tags, but it gets the answer without its "
                "reasoning. Give it a `reasoning` parameter, or TRL's signature, whose "
                "`completions` hold the whole reply."
            )

    @functools.cached_property
    def _takes_reasoning(self) -> bool:
        """Whether the function has a parameter `reasoning` after `answer` and `row`."""
        return bool(self._signature and _REASONING in list(self._signature.parameters)[2:])

    def require_columns(self, rows: Iterable[dict[str, Any]], whose: str) -> None:
        """Refuses a function with TRL's signature that needs a column which none of `rows` has."""
        if not self.has_trl_signature:
            return
        missing = self._required_columns()
        seen: dict[str, Any] = {}
        for fields in rows if missing else ():
            seen |= dict.fromkeys(fields)
            missing = [name for name in missing if name not in fields]
            if not missing:
                return
        if missing:
            raise UserError(
                f"{self._place} needs `{missing[0]}`, which is neither in `args` nor a field of "
                f"{whose}.{did_you_mean(missing[0], seen)}"
            )

    def _required_columns(self) -> list[str]:
        given = {*_TRL_ARGUMENTS, _REASONING, *self.args}
        return [name for name, needed in self._keywords.items() if needed and name not in given]

    def scores(
        self, predictions: Sequence[Prediction], progress: TrainingProgress
    ) -> list[float | None]:
        """Returns each answer's score, or None if TRL's signature says that it does not apply."""
        if self.has_trl_signature:
            return self._batch_scores(predictions, progress) if predictions else []
        return [self._row_score(prediction) for prediction in predictions]

    def _row_keywords(self, reasoning: str) -> dict[str, Any]:
        keywords = copy.deepcopy(self.args)
        if self._takes_reasoning:
            keywords[_REASONING] = reasoning
        return keywords

    def _row_score(self, row: Prediction) -> float:
        keywords = self._row_keywords(row.reasoning)
        try:
            score = _result_of(self._function(row.answer, copy.deepcopy(row.fields), **keywords))
        except (Exception, SystemExit) as error:
            raise self._failure(row, f"{_raised(error)}, on {row.answer!r:.80}") from error
        return self._as_number(score, row)

    def _batch_scores(
        self, rows: Sequence[Prediction], progress: TrainingProgress
    ) -> list[float | None]:
        try:
            scores = self._call_as_trl(rows, progress)
        except (Exception, SystemExit) as error:
            problem = f"{_raised(error)}, on this row or one of the {len(rows) - 1:,} after it"
            raise self._failure(rows[0], problem) from error
        if hasattr(scores, "tolist"):
            scores = scores.tolist()
        if not isinstance(scores, list | tuple) or len(scores) != len(rows):
            problem = f"returned {scores!r:.60}, and not a list of {len(rows):,} scores"
            raise self._failure(rows[0], problem)
        return [
            None if score is None else self._as_number(score, row)
            for score, row in zip(scores, rows, strict=True)
        ]

    def _call_as_trl(self, rows: Sequence[Prediction], progress: TrainingProgress) -> Any:
        """Calls the function with texts or with turns, whichever the data has, as TRL does.

        The runner treats a text as a user's turn, so a function that indexes texts as if they were
        turns, as in `completion[0]["content"]`, is called again with turns.
        """
        if not any(row.messages for row in rows):
            try:
                return _result_of(self._function(**self._trl_keywords(rows, progress, False)))
            except (TypeError, IndexError) as error:
                if not str(error).startswith(("string indices", "string index")):
                    raise
        return _result_of(self._function(**self._trl_keywords(rows, progress, True)))

    def _trl_keywords(
        self, rows: Sequence[Prediction], progress: TrainingProgress, as_turns: bool
    ) -> dict[str, Any]:
        names = [name for row in rows for name in row.fields] + self._required_columns()
        keywords: dict[str, Any] = {}
        if _REASONING in self._keywords:  # A column of that name replaces this, as it is TRL's.
            keywords[_REASONING] = [row.reasoning for row in rows]
        for name in dict.fromkeys(names):
            keywords[name] = [copy.deepcopy(row.fields.get(name)) for row in rows]
        if as_turns:
            keywords["prompts"] = list(map(_prompt_turns, rows))
            keywords["completions"] = [[{"role": "assistant", "content": row.text}] for row in rows]
        else:
            keywords["prompts"] = [row.prompt for row in rows]
            keywords["completions"] = [row.text for row in rows]
        keywords["completion_ids"] = [list(row.token_ids) for row in rows]
        keywords |= {"trainer_state": progress, "log_extra": _ignore, "log_metric": _ignore}
        keywords |= copy.deepcopy(self.args)
        if self._takes_any_keyword:
            return keywords
        return {name: value for name, value in keywords.items() if name in self._keywords}

    def _as_number(self, score: Any, row: Prediction) -> float:
        with suppress(TypeError, ValueError, RuntimeError, OverflowError):
            if math.isfinite(score):
                return float(score)
        raise self._failure(row, f"returned {score!r:.60}, no number, for {row.answer!r:.80}")

    def _failure(self, row: Prediction, problem: str) -> MetricFailed:
        role = "metric" if self.recipe_key == "metrics" else "reward"
        return MetricFailed(f"{row.source}: the {role} {self.target} {problem}.")


def _prompt_turns(row: Prediction) -> list[Message]:
    return copy.deepcopy(list(row.messages)) or [{"role": "user", "content": row.prompt}]


def _ignore(name: str, value: Any) -> None:
    """Stands in for TRL's `log_extra` and `log_metric`."""


def _raised(error: BaseException) -> str:
    log.debug("The metric raised", exc_info=True)
    return f"raised {type(error).__name__}: {first_line(error)}"


@functools.cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Returns one lasting loop for each process, because an async client is tied to its loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _result_of(returned: Any) -> Any:
    """Returns what a function returned, after waiting for it if the function is `async`."""
    if not inspect.iscoroutine(returned):
        return returned
    return asyncio.run_coroutine_threadsafe(returned, _event_loop(os.getpid())).result()
