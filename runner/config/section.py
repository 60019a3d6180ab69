"""The base class and the field types that all sections of a recipe share."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    """The base class of a recipe's sections. It refuses unknown keys and values of a wrong type."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _yes_or_no(value: Any) -> Any:
    words = {"yes": True, "on": True, "no": False, "off": False}
    return words.get(value.lower(), value) if isinstance(value, str) else value


def _whole_number(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Switch = Annotated[bool, BeforeValidator(_yes_or_no)]
"""A boolean that may also be written as yes, no, on or off."""
Count = Annotated[int, Field(ge=1), BeforeValidator(_whole_number)]
"""An integer of at least 1, which may also be written as a whole float such as `1e3`."""
OneOrMore = BeforeValidator(_as_list)
"""Lets a list field be given as a single value, which becomes a list of one."""
Word = Annotated[str, BeforeValidator(_number_as_text)]
"""A string field that also accepts an integer, so that a name such as 2024 needs no quotes."""
Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
