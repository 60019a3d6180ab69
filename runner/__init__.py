"""Recipe Runner: one YAML recipe in, a trained, evaluated, loadable model out."""

from runner.api import load, run

__all__ = ["load", "run"]
