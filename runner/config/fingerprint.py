"""Tells whether a caller's function or class is the one that importing its name gives."""

import argparse
import dataclasses
import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from runner.config.user_code import is_own_module

_SCALARS = (type(None), bool, int, float, complex, str, bytes, re.Pattern)
_CONTAINERS = (list, tuple, dict, set, frozenset)
_CODE = (FunctionType, functools.partial, type)
_FILLING = {"STORE_SUBSCR", "add", "append", "extend", "setdefault", "update"}
_DEEPEST = 12


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of its comprehensions and inner functions too."""
    yield from dis.get_instructions(code)
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _instructions(constant)


def _is_setting(value: Any) -> bool:
    """A library's objects, such as a model that is None until it is loaded, change in use."""
    kinds = (*_SCALARS, *_CONTAINERS, *_CODE, SimpleNamespace, argparse.Namespace)
    is_record = dataclasses.is_dataclass(value) or is_own_module(type(value).__module__)
    return value is not None and (is_record or isinstance(value, kinds))


def _variables(function: FunctionType) -> dict[str, Any]:
    """What it reads from enclosing functions, from its module, and from the modules there."""
    names = {each.argval for each in _instructions(function.__code__) if each.opcode in dis.hasname}
    found = {name: x for name, x in function.__globals__.items() if name in names}
    for prefix, module in list(found.items()):
        if isinstance(module, ModuleType):
            found |= {f"{prefix}.{name}": x for name, x in vars(module).items() if name in names}
    settings = {name: value for name, value in found.items() if _is_setting(value)}
    return settings | dict(inspect.getclosurevars(function).nonlocals)


def _working_state(unused: FunctionType) -> set[str]:
    """The variables that its own calls change: a counter, or a cache that starts out empty."""
    steps = list(_instructions(unused.__code__))
    names = {each.argval for each in steps if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    if any(each.opname in _FILLING or each.argrepr in _FILLING for each in steps):
        variables = _variables(unused).items()
        names |= {name for name, x in variables if isinstance(x, _CONTAINERS) and not x}
    return names


def _parts(value: Any, unused: Any) -> Any:
    """What decides how the value behaves, beside its type."""
    if isinstance(value, FunctionType):
        state = _working_state(unused)
        variables = {name: x for name, x in sorted(_variables(value).items()) if name not in state}
        return [value.__code__, value.__defaults__, value.__kwdefaults__, variables]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, type):
        members = vars(value).items()
        kept = (*_SCALARS, FunctionType)
        return [value.__qualname__, {name: x for name, x in members if isinstance(x, kept)}]
    return value.__name__ if isinstance(value, ModuleType) else getattr(value, "__dict__", None)


def behaves_alike(given: Any, unused: Any, seen: frozenset[int] = frozenset()) -> bool:
    """`unused` was just imported. That makes new objects, so they are compared by content."""
    if given is unused or id(given) in seen or len(seen) > _DEEPEST:
        return True
    if type(given).__qualname__ != type(unused).__qualname__:
        return False
    if isinstance(given, (*_SCALARS, set, frozenset)) or inspect.iscode(given):
        return bool(given == unused)
    if isinstance(given, dict):
        return behaves_alike(list(given.items()), list(unused.items()), seen | {id(given)})
    if isinstance(given, list | tuple):
        return len(given) == len(unused) and all(
            behaves_alike(ours, theirs, seen) for ours, theirs in zip(given, unused, strict=True)
        )
    return behaves_alike(_parts(given, unused), _parts(unused, unused), seen | {id(given)})
