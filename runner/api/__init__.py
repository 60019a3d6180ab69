"""The Python API: everything that the command line does, as functions with typed results.

Each command has a function of its own name, except that `eval` is `evaluate`. A result's `as_json`
returns what the command prints with `--json`.

A module is imported when one of its names is first used, because every command imports this
package. No module here is named like a public function, as importing it would hide that function.
"""

import importlib
from typing import TYPE_CHECKING

_NAMES_BY_MODULE = {
    "runner.api.answers": ["Answer", "Chat", "answer", "answer_file", "chat"],
    "runner.api.catalog": [
        "Catalog",
        "ComposedRecipe",
        "compose",
        "recipe_keys",
        "recipe_schema",
        "recipes",
    ],
    "runner.api.deletion": ["Deletion", "clean", "rm"],
    "runner.api.eval": ["Evaluation", "Scores", "evaluate"],
    "runner.api.forecasts": ["Backtest", "Forecast", "forecast"],
    "runner.api.generation": ["generate"],
    "runner.api.generation_options": ["GenerationOptions"],
    "runner.api.model_export": ["Export", "export"],
    "runner.api.html_report": ["Report", "report"],
    "runner.api.recipe_check": ["PreviewRow", "check", "preview"],
    "runner.api.run_diff": ["Diff", "ScoreDiff", "diff"],
    "runner.api.run_list": ["ListedRun", "disk_usage", "runs"],
    "runner.api.server": ["Server", "serve"],
    "runner.api.starter": ["NewRecipe", "init"],
    "runner.api.trained_model": ["Merge", "load", "merge"],
    "runner.api.sweep_result": ["Sweep"],
    "runner.api.training": ["Training", "run", "sweep", "train"],
    "runner.generation.replies": ["Reply"],
    "runner.sweeps.sweep_check": ["SweepCheck"],
    "runner.inspection": ["Check", "CheckedSet"],
    "runner.runs.folder": ["Run"],
    "runner.runs.summary": ["Summary"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_OF)

if TYPE_CHECKING:
    from runner.api.answers import Answer as Answer
    from runner.api.answers import Chat as Chat
    from runner.api.answers import answer as answer
    from runner.api.answers import answer_file as answer_file
    from runner.api.answers import chat as chat
    from runner.api.catalog import Catalog as Catalog
    from runner.api.catalog import ComposedRecipe as ComposedRecipe
    from runner.api.catalog import compose as compose
    from runner.api.catalog import recipe_keys as recipe_keys
    from runner.api.catalog import recipe_schema as recipe_schema
    from runner.api.catalog import recipes as recipes
    from runner.api.deletion import Deletion as Deletion
    from runner.api.deletion import clean as clean
    from runner.api.deletion import rm as rm
    from runner.api.eval import Evaluation as Evaluation
    from runner.api.eval import Scores as Scores
    from runner.api.eval import evaluate as evaluate
    from runner.api.forecasts import Backtest as Backtest
    from runner.api.forecasts import Forecast as Forecast
    from runner.api.forecasts import forecast as forecast
    from runner.api.generation import generate as generate
    from runner.api.generation_options import GenerationOptions as GenerationOptions
    from runner.api.html_report import Report as Report
    from runner.api.html_report import report as report
    from runner.api.model_export import Export as Export
    from runner.api.model_export import export as export
    from runner.api.recipe_check import PreviewRow as PreviewRow
    from runner.api.recipe_check import check as check
    from runner.api.recipe_check import preview as preview
    from runner.api.run_diff import Diff as Diff
    from runner.api.run_diff import ScoreDiff as ScoreDiff
    from runner.api.run_diff import diff as diff
    from runner.api.run_list import ListedRun as ListedRun
    from runner.api.run_list import disk_usage as disk_usage
    from runner.api.run_list import runs as runs
    from runner.api.server import Server as Server
    from runner.api.server import serve as serve
    from runner.api.starter import NewRecipe as NewRecipe
    from runner.api.starter import init as init
    from runner.api.sweep_result import Sweep as Sweep
    from runner.api.trained_model import Merge as Merge
    from runner.api.trained_model import load as load
    from runner.api.trained_model import merge as merge
    from runner.api.training import Training as Training
    from runner.api.training import run as run
    from runner.api.training import sweep as sweep
    from runner.api.training import train as train
    from runner.generation.replies import Reply as Reply
    from runner.inspection import Check as Check
    from runner.inspection import CheckedSet as CheckedSet
    from runner.runs.folder import Run as Run
    from runner.runs.summary import Summary as Summary
    from runner.sweeps.sweep_check import SweepCheck as SweepCheck
else:

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_OF[name]), name)

    def __dir__():
        return sorted({*globals(), *__all__})
