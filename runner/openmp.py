"""How long an idle OpenMP thread spins before it sleeps.

By default it spins for long, on a core that the thread it waits for may need. But each sleep has to
be woken from, which takes a tenth of a step on a virtual machine that is otherwise idle.
"""

import os
import re
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

# Work that starts later must not make the run collapse, so even the first is short.
_ALONE, _BESIDE_OTHER_WORK = 3000, 1000
CROWDED = "RUNNER_CROWDED"
"""This variable names a file that exists while a sweep's trials have more threads than cores."""


def spin_count(load: Path = Path("/proc/loadavg")) -> int:
    with suppress(OSError):
        if re.search(r" 1/", load.read_text()):  # Linux counts the running threads there.
            return _ALONE
    return _BESIDE_OTHER_WORK


def prefer_sleep() -> None:
    """Before torch is imported. GNU's OpenMP heeds it only in `sleep_while`, given a spin count."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@cache
def sleep_while(flag: Path) -> None:
    """Idle threads do not spin as long as the file exists. Set torch's threads after this.

    GNU's OpenMP reads its spin count only once. But its manual says that it stops spinning while
    it has more threads than CPUs, so a spare team is kept asleep for that time.
    """
    import torch

    def keep_spare_team() -> None:
        try:
            torch.set_num_threads(len(os.sched_getaffinity(0)) + 1)
            torch.ones(1 << 16)  # A smaller tensor is filled without the team.
        finally:
            started.set()
        while flag.exists():
            time.sleep(0.2)

    if hasattr(os, "sched_getaffinity"):
        started = threading.Event()
        threading.Thread(target=keep_spare_team, daemon=True).start()
        started.wait()
