"""Tells whether a caller's function or class is the one that importing its name gives."""

import functools
import inspect
from types import FunctionType, MethodType, ModuleType
from typing import Any

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_DEEPEST = 12


def _closure(function: FunctionType) -> dict[str, Any]:
    """What it reads from enclosing functions, and its module's constants and helpers."""
    variables = inspect.getclosurevars(function)
    # A module's other objects, such as a cache or a loaded model, change as it is used.
    constants = {
        name: value
        for name, value in variables.globals.items()
        if isinstance(value, (*_SCALARS[1:], FunctionType, functools.partial))
    }
    return constants | dict(variables.nonlocals)


def _parts(value: Any) -> Any:
    """What decides how the value behaves, beside its type."""
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, _closure(value)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, type):
        members = vars(value).items()
        kept = (*_SCALARS, FunctionType)
        return [value.__qualname__, {name: x for name, x in members if isinstance(x, kept)}]
    return value.__name__ if isinstance(value, ModuleType) else getattr(value, "__dict__", None)


def behaves_alike(one: Any, other: Any, seen: frozenset[int] = frozenset()) -> bool:
    """Compares by content, as importing a module again makes new objects of everything in it."""
    if one is other or id(one) in seen or len(seen) > _DEEPEST:
        return True
    if type(one).__qualname__ != type(other).__qualname__:
        return False
    if isinstance(one, (*_SCALARS, set, frozenset)) or inspect.iscode(one):
        return bool(one == other)
    if isinstance(one, dict):
        return behaves_alike(list(one.items()), list(other.items()), seen | {id(one)})
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(
            behaves_alike(ours, theirs, seen) for ours, theirs in zip(one, other, strict=True)
        )
    return behaves_alike(_parts(one), _parts(other), seen | {id(one)})
