"""Finds the Python code that a recipe names by `_target_` without running it, and imports it."""

import ast
import importlib
import importlib.util
import inspect
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.errors import UserError, did_you_mean, first_line

_INSTALLED = {"site-packages", "dist-packages"}
# The content that each of the user's files had when it was last imported.
_imported: dict[Path, bytes] = {}


def _file_of(module: str, root: Path) -> Path | None:
    path = root.joinpath(*module.split("."))
    for file in (path / "__init__.py", path.with_suffix(".py")):
        if file.is_file():
            return file
    return None


def _root_of(module: str) -> Path:
    """Returns the folder from which the module is imported. The working folder is tried first."""
    if _file_of(module, Path.cwd()):
        return Path.cwd()
    top = module.partition(".")[0]
    spec = None if top == "__main__" else importlib.util.find_spec(top)
    if not spec:
        raise UserError(f"there is no module {module}, in the working folder or installed")
    package_folders = list(spec.submodule_search_locations or [])
    return Path(package_folders[0] if package_folders else str(spec.origin)).parent


def _imports_of(module: str, file: Path) -> list[str]:
    """Returns every name in the file's imports that may be a module, and the module's package."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{file}:{getattr(error, 'lineno', 1)}: {error.args[0]}") from None
    parts = module.split(".")
    package = parts if file.name == "__init__.py" else parts[:-1]
    names = [module.rpartition(".")[0]]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            if node.module:
                base.append(node.module)
            names += [".".join(base), *(".".join([*base, alias.name]) for alias in node.names)]
    return [name for name in names if name and name.partition(".")[0] != "runner"]


def user_files(target: str) -> dict[str, Path]:
    """Returns the user's source files that a `_target_` depends on, by module name.

    These are the target's module, and the modules from the same folder tree that it imports,
    directly or not. A target in an installed library has no such files.
    """
    module = target.rpartition(".")[0]
    root = _root_of(module)
    if _INSTALLED & set(root.parts) or root == Path(os.__file__).parent:
        return {}
    files: dict[str, Path] = {}
    names = [module]
    for name in names:  # The list grows as further imports are found.
        if name in files:
            continue
        if file := _file_of(name, root):
            files[name] = file
            names += _imports_of(name, file)
    return files


def is_own_module(name: str) -> bool:
    """Returns whether the module is one of the user's files that was imported for a `_target_`."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return file is not None and Path(file) in _imported


def forget_imports() -> None:
    """Makes the next `import_target` import the user's modules afresh, even if no file changed."""
    _imported.clear()


def import_target(target: str, afresh: bool = False) -> Any:
    """Imports and returns the function or class that a `_target_` names.

    The user's modules are imported again if their files changed, because the run's id hashes the
    files as they are on disk. With `afresh`, they always are, which resets any state they keep.
    """
    module_name, _, name = target.rpartition(".")
    files = user_files(target)
    if files:
        root = str(_root_of(module_name))
        if sys.path[0] != root:
            sys.path.insert(0, root)
    importlib.invalidate_caches()
    # Python would reuse cached bytecode after an edit that keeps the file's size and second.
    previous_setting = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        contents = {file: file.read_bytes() for file in files.values()}
        has_changed = any(_imported.get(file) != content for file, content in contents.items())
        if has_changed or afresh:
            for stale_module in files:
                sys.modules.pop(stale_module, None)
        module = importlib.import_module(module_name)
        _imported.update(contents)
    except Exception as error:
        raise UserError(
            f"importing it failed: {type(error).__name__}: {first_line(error)}"
        ) from error
    finally:
        sys.dont_write_bytecode = previous_setting
    if not hasattr(module, name):
        raise UserError(
            f"{module_name} has no {name}.{did_you_mean(name, dir(module))}".rstrip(".")
        )
    return getattr(module, name)


def require_callable(function: Any, takes: str, /, *arguments: Any, **keywords: Any) -> None:
    """Raises an error unless the function accepts these arguments, which `takes` describes."""
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        with_args = " and its `args`" if keywords else ""
        raise UserError(f"it cannot be called with {takes}{with_args}: {error}.") from None
