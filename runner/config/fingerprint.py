"""Checks that a function or class passed from Python equals the one that its file defines."""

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
_INSERTING_OPERATIONS = {"STORE_SUBSCR", "add", "append", "extend", "setdefault", "update"}
_MAX_DEPTH = 12


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the bytecode instructions of the code, its comprehensions and its inner functions."""
    yield from dis.get_instructions(code)
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _instructions(constant)


def _is_setting(value: Any) -> bool:
    """Returns whether a global variable's value must equal the one that a fresh import gives it.

    None and a library's objects need not, because they change in use. For example, a model may be
    None until it is loaded.
    """
    kinds = (*_SCALARS, *_CONTAINERS, *_CODE, SimpleNamespace, argparse.Namespace)
    is_record = dataclasses.is_dataclass(value) or is_own_module(type(value).__module__)
    return value is not None and (is_record or isinstance(value, kinds))


def _variables(function: FunctionType) -> dict[str, Any]:
    """Returns the outside variables that a function reads, by name.

    They come from its closure, its module's globals, and the modules among those globals.
    """
    instructions = _instructions(function.__code__)
    names = {step.argval for step in instructions if step.opcode in dis.hasname}
    variables = {name: value for name, value in function.__globals__.items() if name in names}
    for prefix, module in list(variables.items()):
        if isinstance(module, ModuleType):
            members = vars(module).items()
            variables |= {f"{prefix}.{name}": value for name, value in members if name in names}
    settings = {name: value for name, value in variables.items() if _is_setting(value)}
    return settings | dict(inspect.getclosurevars(function).nonlocals)


def _working_state(fresh: FunctionType) -> set[str]:
    """Returns the names of the variables that a newly imported function changes when it is called.

    Examples are a counter, and a cache that starts out empty.
    """
    steps = list(_instructions(fresh.__code__))
    names = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    operations = {step.opname for step in steps} | {step.argrepr for step in steps}
    if operations & _INSERTING_OPERATIONS:
        for name, value in _variables(fresh).items():
            if isinstance(value, _CONTAINERS) and not value:
                names.add(name)
    return names


def _parts(value: Any, fresh: Any) -> Any:
    """Returns the contents that decide how a value behaves, such as a function's code.

    `fresh` is the value's newly imported counterpart, which shows the variables to ignore.
    """
    if isinstance(value, FunctionType):
        state = _working_state(fresh)
        variables = {
            name: item for name, item in sorted(_variables(value).items()) if name not in state
        }
        return [value.__code__, value.__defaults__, value.__kwdefaults__, variables]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, type):
        compared = (*_SCALARS, FunctionType)
        members = {name: item for name, item in vars(value).items() if isinstance(item, compared)}
        return [value.__qualname__, members]
    return value.__name__ if isinstance(value, ModuleType) else getattr(value, "__dict__", None)


def behaves_alike(given: Any, fresh: Any, seen: frozenset[int] = frozenset()) -> bool:
    """Returns whether `given` has the same code and constants as `fresh`, a newly imported copy.

    Importing makes new objects, so the two are compared by content and not by identity.
    """
    if given is fresh or id(given) in seen or len(seen) > _MAX_DEPTH:
        return True
    if type(given).__qualname__ != type(fresh).__qualname__:
        return False
    if isinstance(given, (*_SCALARS, set, frozenset)) or inspect.iscode(given):
        return bool(given == fresh)
    if isinstance(given, dict):
        return behaves_alike(list(given.items()), list(fresh.items()), seen | {id(given)})
    if isinstance(given, list | tuple):
        return len(given) == len(fresh) and all(
            behaves_alike(left, right, seen) for left, right in zip(given, fresh, strict=True)
        )
    return behaves_alike(_parts(given, fresh), _parts(fresh, fresh), seen | {id(given)})
