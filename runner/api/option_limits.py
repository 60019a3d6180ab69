"""The allowed ranges of numeric arguments such as `top_p`, for the API and the command line."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from runner.errors import UserError


class UsageError(UserError):
    """An argument has a wrong value. The command line adds a pointer to the command's `--help`."""


@dataclass(frozen=True)
class Range:
    """The finite numbers that an option accepts, from `low` to `high` with both included."""

    kind: type[int] | type[float]
    low: float
    high: float = math.inf

    def read(self, value: object) -> float:
        """Converts a number or its text to int or float. Raises ValueError if out of range."""
        with suppress(ValueError, OverflowError):
            # Converting the text refuses True and 1.5 as whole numbers, and accepts NumPy's types.
            number = self.kind(f"{value}")
            if self.low <= number <= self.high and math.isfinite(number):
                return number
        noun = "whole number" if self.kind is int else "number"
        end = f"to {self.high:g}" if self.high < math.inf else "up"
        raise ValueError(f"expected a {noun} from {self.low:g} {end}, not {value}")


OPTION_LIMITS = {
    "seed": Range(int, 0, 2**32),
    # generate
    "max_new_tokens": Range(int, 1),
    "temperature": Range(float, 0),
    "top_p": Range(float, 1e-6, 1),
    "top_k": Range(int, 0),
    "repetition_penalty": Range(float, 0.01),
    # serve
    "port": Range(int, 0, 65_535),
    # forecast
    "horizon": Range(int, 1, 10_000),
    "samples": Range(int, 1, 10_000),
    "backtest": Range(int, 1),
    "every": Range(int, 1),
    # preview
    "rows": Range(int, 1),
}


def checked(option: str, value: object) -> Any:
    """Returns an argument such as `top_p` as a number, and refuses one outside its range."""
    try:
        return OPTION_LIMITS[option].read(value)
    except ValueError as error:
        raise UsageError(f"{option}: {error}.") from None


def checked_or_none(option: str, value: object) -> Any:
    """Returns None for an unset numeric argument, and otherwise its value after a range check."""
    return None if value is None else checked(option, value)
