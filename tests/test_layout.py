"""The package's shape: imports point one way, quick answers stay light, the wheel is whole."""

import ast
import os
import re
import subprocess
import sys
import zipfile
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from runner.cli.parsing import COMMANDS

from support.paths import ROOT

# A module may import from its own line and from those below.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__", "api"},
    {"sweeps", "report", "serving"},
    {"inspection", "planning", "evaluation"},
    {"experiment"},
    {"final_scores"},
    {"resolve", "upgrade"},
    {"export"},
    {"training"},
    {"scoring"},
    {"engine", "endpoints"},
    {"series"},
    {"generation"},
    {"model"},
    {"distributed"},
    {"data"},
    {"runs"},
    {"config"},
    {"system", "errors"},
]
HEAVY = ("torch", "transformers", "trl", "peft", "datasets", "tokenizers")


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def source_files():
    return sorted((ROOT / "runner").rglob("*.py"))


def test_imports_point_down():
    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    upward = set()
    for file in source_files():
        path = file.relative_to(ROOT / "runner")
        layer = path.parts[0].removesuffix(".py")
        for name in imports_of(file):
            top, *rest = name.split(".")
            if top == "runner" and depth[rest[0]] < depth[layer]:
                upward.add((path.as_posix(), ".".join(rest[:2])))
            assert top not in HEAVY or layer not in ("runs", "config"), f"{file} imports {name}"
    assert upward == {("data/survey.py", "series.codec")}


def test_the_cpu_fast_paths_are_behind_one_function():
    outside = [file for file in source_files() if file.parent.name != "cpu"]
    names = {name for file in outside for name in imports_of(file) if ".model.cpu" in name}
    assert names == {"runner.model.cpu.fast_paths.fast_paths"}


def test_only_commands_share_a_file_name():
    names = Counter(file.stem for file in source_files() if file.stem != "__init__")
    assert {name for name, count in names.items() if count > 1} <= COMMANDS.keys()


def test_the_tests_mirror_the_source_and_import_no_other_test():
    tests = list((ROOT / "tests").rglob("test_*.py"))
    folders = {file.parent.relative_to(ROOT / "tests") for file in tests}
    assert folders == {file.parent.relative_to(ROOT / "runner") for file in source_files()}
    for file in [*tests, *(ROOT / "tests/support").glob("*.py")]:
        assert not [name for name in imports_of(file) if re.search(r"(^|\.)test_", name)], file


def test_no_modules_import_each_other_in_a_circle():
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts): file
        for file in (ROOT / "runner").rglob("[!_]*.py")
    }
    needs = {
        module: {each for name in imports_of(file) for each in (name, name.rpartition(".")[0])}
        & files.keys()
        for module, file in files.items()
    }
    # The main module imports each command's module by its name.
    needs["runner.cli.main"] |= {f"runner.cli.{name}" for name in COMMANDS}
    assert len(list(TopologicalSorter(needs).static_order())) == len(files)


@pytest.mark.parametrize("case", ["help", "runs", "typo", "broken line", "finished", "bad prompts"])
def test_quick_answers_import_no_model_library(case, basics, train):
    run = train().id if case in ("finished", "bad prompts") else None
    Path("broken.jsonl").write_text('{"text": "fine"}\n{oops\n')
    arguments, status = {
        "help": (["--help"], 0),
        "runs": (["runs"], 0),
        "typo": (["recipe=snip_lora", "adapter.rnak=4"], 2),
        "broken line": (["recipe=snip_lora", "data.train=broken.jsonl"], 2),
        "finished": (basics, 0),
        "bad prompts": (["generate", run, "--file=broken.jsonl"], 2),
    }[case]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "runner", *arguments],
        capture_output=True,
        text=True,
    )
    assert done.returncode == status
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & set(HEAVY)


@pytest.mark.parametrize(
    ("screen", "expected"),
    [("cp1252:strict", b"Caf\xe9 \\u732b"), ("ascii:surrogateescape", "Café 猫".encode())],
)
def test_output_is_utf8_without_a_locale_and_escaped_in_a_narrow_one(here, screen, expected):
    Path("recipes").mkdir()
    Path("recipes/mine.yaml").write_text("# Café 猫\nseed: 5\n", encoding="utf-8")
    locale = os.environ | {"PYTHONIOENCODING": screen}
    shown = subprocess.check_output([sys.executable, "-m", "runner", "recipes"], env=locale)
    assert expected in shown


def test_the_wheel_holds_recipes_options_and_samples(here):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", here],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(here.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    Path("recipes").mkdir()
    Path("recipes/mine.yaml").write_text("defaults: [snip_lora]\nseed: 5\n")
    script = """
import sys
sys.path.insert(0, "site")
from runner.config import compose, input_files, library
recipe = input_files.with_absolute_paths(compose.compose(["recipe=mine"]).recipe)
print(recipe.seed, recipe.adapter.rank, library.BUNDLED.name, recipe.data.train[0].files()[0])
"""
    shown = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert shown.startswith("5 4 bundled")
    assert "site/runner/samples" in shown
    assert Path("site/hydra_plugins/recipe_runner.py").exists()
    assert list(Path("site/runner/report").glob("*.html*"))
