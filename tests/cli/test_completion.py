"""Tab completion, as the runner computes it and as bash and zsh show it on a terminal."""

import os
import pty
import select
import shutil
import sys
import time
from pathlib import Path

import pytest

from runner.cli.completion import completions

from support.config_files import save

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("recipe-runner ch", ["check"]),
        ("python -m runner rec", ["recipe=", "recipes"]),
        ("A=1 /env/bin/python3 -u -m runner check rec", ["recipe="]),
        ("recipe-runner recipe=lokr", ["recipe=lokr_phi2", "recipe=lokr_prodigy"]),
        ("recipe-runner check adapter", ["adapter.", "adapter="]),
        ("recipe-runner -m adapter=lora,d", ["adapter=lora,dora"]),
        ("recipe-runner train=", ["train=fast"]),
        ("recipe-runner +exp", ["+experiment="]),
        ("recipe-runner --config-dir more train=s", ["train=slow"]),
        ("recipe-runner train.lea", ["train.learning_rate="]),
        ("recipe-runner data.seri", ["data.series."]),
        ("recipe-runner data.series.hi", ["data.series.high=", "data.series.history="]),
        ("recipe-runner data.loss_on=l", ["data.loss_on=last"]),
        ("recipe-runner merge=f", ["merge=false"]),
        ("recipe-runner data.train=ro", ["data.train=rows.jsonl"]),
        ("recipe-runner eval RUN data.eval=co", ["data.eval=conf/"]),
        ("recipe-runner hydra/launcher=j", ["hydra/launcher=joblib"]),
        ("recipe-runner generate ro", ["rows.jsonl"]),
        ("recipe-runner --fr", ["--fresh"]),
        ("recipe-runner --config-dir absent 'x a=[ --cfg wrong see", ["seed="]),
        ("recipe-runner --cfg j", ["job"]),
    ],
)  # fmt: skip
def test_the_last_word_is_completed(line, expected):
    save({"conf/train/fast.yaml": "", "conf/experiment/a.yaml": "", "more/train/slow.yaml": ""})
    assert completions(line) == expected


def test_the_query_ends_at_the_cursor(cli, monkeypatch):
    monkeypatch.setenv("COMP_LINE", "recipe-runner prev seed=1")
    monkeypatch.setenv("COMP_POINT", "18")
    assert cli("-sc", "query=bash").out == "preview\n"
    assert "install=bash or install=zsh" in cli("-sc", "install=fish").err


def type_into(shell, keys):
    """Types into an interactive shell until it has written the file `done`."""
    child, terminal = pty.fork()
    if not child:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "HOME": str(Path.cwd()), "TERM": "xterm"}
        os.execvpe(shell[0], shell, environment)
    os.write(terminal, f"{keys}touch done; exit\n".encode())
    deadline = time.monotonic() + 120
    while not Path("done").exists() and time.monotonic() < deadline:
        if select.select([terminal], [], [], 0.1)[0]:
            try:
                os.read(terminal, 4096)
            except OSError:  # The shell has left.
                break
    os.close(terminal)
    os.waitpid(child, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shell", [["bash", "--norc", "-i"], ["zsh", "-f", "-i"]], ids=lambda s: s[0]
)
def test_a_real_shell_completes_on_tab(shell):
    if not shutil.which(shell[0]):
        pytest.skip(f"needs {shell[0]}")
    save({"my data/a.jsonl": "", "sets/b c.jsonl": ""})
    # Control-A goes to the start of the line, where `echo` makes the shell write the line down.
    typed = "che\trecipe=snip_l\ttrain.lea\t1 data.train=set\t\t\x01echo >>lines \n"
    install = f'eval "$(recipe-runner -sc install={shell[0]})"\n'
    other_python = "python rows.j\t\x01echo >>lines \n"
    type_into(shell, f"{install}recipe-runner {typed}python -m runner {typed}{other_python}")
    completed = "check recipe=snip_lora train.learning_rate=1 data.train=sets/b c.jsonl"
    lines = Path("lines").read_text().splitlines()
    assert lines[:2] == [f"recipe-runner {completed}", f"python -m runner {completed}"]
    assert lines[2].startswith("python rows.j")
