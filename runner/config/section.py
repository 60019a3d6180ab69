"""What all parts of the schema share."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    """Unknown keys are errors, and no value is converted behind the user's back."""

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
Count = Annotated[int, Field(ge=1), BeforeValidator(_whole_number)]
OneOrMore = BeforeValidator(_as_list)
Word = Annotated[str, BeforeValidator(_number_as_text)]
