"""How long idle OpenMP threads spin."""

import os
import subprocess
import sys

import pytest

from runner.system import openmp


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, ["1000", "3000"]),
        ({"GOMP_SPINCOUNT": "7"}, ["7"]),
        ({"OMP_WAIT_POLICY": "active"}, ["None"]),
    ],
)
def test_idle_threads_soon_sleep_unless_the_user_says_otherwise(own, expected):
    environment = {key: value for key, value in os.environ.items() if key != "GOMP_SPINCOUNT"}
    script = "import os, runner; print(os.environ.get('GOMP_SPINCOUNT'))"
    shown = subprocess.check_output([sys.executable, "-c", script], env=environment | own)
    assert shown.decode().strip() in expected


@pytest.mark.parametrize(
    ("load", "expected"),
    [("1/120", 3000), ("2/120", 1000), ("11/120", 1000), ("0/0", 1000), (None, 1000)],
)
def test_idle_threads_sleep_soonest_unless_nothing_else_is_known_to_run(load, expected, tmp_path):
    if load:
        (tmp_path / "loadavg").write_text(f"1.01 0.50 0.31 {load} 4211\n")
    assert openmp.spin_count(tmp_path / "loadavg") == expected
