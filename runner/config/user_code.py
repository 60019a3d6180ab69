"""Python code that a recipe names by `_target_`: found without running it, and imported on use."""

import ast
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from runner.errors import UserError, did_you_mean, first_line

_INSTALLED = {"site-packages", "dist-packages"}
_imported: dict[Path, bytes] = {}


def _file_of(module: str, root: Path) -> Path | None:
    path = root.joinpath(*module.split("."))
    return next((f for f in (path / "__init__.py", path.with_suffix(".py")) if f.is_file()), None)


def _root_of(module: str) -> Path:
    """The folder that the module is imported from. The working folder comes first."""
    if _file_of(module, Path.cwd()):
        return Path.cwd()
    top = module.partition(".")[0]
    spec = None if top == "__main__" else importlib.util.find_spec(top)
    if not spec:
        raise UserError(f"there is no module {module}, in the working folder or installed")
    return Path(next(iter(spec.submodule_search_locations or []), str(spec.origin))).parent


def _imports_of(module: str, file: Path) -> list[str]:
    """The names that may be modules, with the package that holds this one."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{file}:{getattr(error, 'lineno', 1)}: {error.args[0]}") from None
    package = module.split(".")[: None if file.name == "__init__.py" else -1]
    names = [module.rpartition(".")[0]]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else []
            base = [*above, *filter(None, [node.module])]
            names += [".".join(base), *(".".join([*base, alias.name]) for alias in node.names)]
    return [name for name in names if name and name.partition(".")[0] != "runner"]


def own_files(target: str) -> dict[str, Path]:
    """The target's module and those beside it that it imports. An installed library has none."""
    names = [target.rpartition(".")[0]]
    root, found = _root_of(names[0]), dict[str, Path]()
    is_installed = _INSTALLED & set(root.parts) or root == Path(os.__file__).parent
    for name in [] if is_installed else names:
        if name not in found and (file := _file_of(name, root)):
            found[name] = file
            names += _imports_of(name, file)
    return found


def is_own_module(name: str) -> bool:
    """Whether it is one of the user's files that a target has led to, and not a library's."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return file is not None and Path(file) in _imported


def forget_imports() -> None:
    """The user's modules are imported anew at their next use, whatever was done to them since."""
    _imported.clear()


def import_target(target: str) -> Any:
    """From the files as they are now, which is how the run's id counts them."""
    module_name, _, name = target.rpartition(".")
    files = own_files(target)
    if files and sys.path[0] != str(root := _root_of(module_name)):
        sys.path.insert(0, str(root))
    importlib.invalidate_caches()
    # Python takes cached bytecode for current if the size and the second of the edit are the same.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        now = {file: file.read_bytes() for file in files.values()}
        if any(_imported.get(file) != content for file, content in now.items()):
            for each in files:
                sys.modules.pop(each, None)
        module = importlib.import_module(module_name)
        _imported.update(now)
    except Exception as error:
        raise UserError(
            f"importing it failed: {type(error).__name__}: {first_line(error)}"
        ) from error
    finally:
        sys.dont_write_bytecode = before
    if not hasattr(module, name):
        raise UserError(
            f"{module_name} has no {name}.{did_you_mean(name, dir(module))}".rstrip(".")
        )
    return getattr(module, name)
