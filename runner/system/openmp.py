"""Chooses how long an idle OpenMP thread spins before it sleeps.

With OpenMP's long default, a spinning thread can block a core that the thread it waits for needs.
Without any spinning, waking the threads takes a tenth of a step on an idle virtual machine.
"""

import re
from contextlib import suppress
from pathlib import Path

# On an idle machine, the longer spin makes a step about 8% faster. If other work starts later, the
# longer spin makes a step 25 to 45% slower than the shorter one, so it is not made longer still.
_SPINS_WHEN_ALONE = 3000
_SPINS_BESIDE_OTHER_WORK = 1000


def spin_count(load: Path = Path("/proc/loadavg")) -> int:
    """Returns how often an idle OpenMP thread spins (`GOMP_SPINCOUNT`): more on an idle machine."""
    with suppress(OSError):
        # The file holds "running/total" threads, and this process is one of the running ones.
        if re.search(r" 1/", load.read_text()):
            return _SPINS_WHEN_ALONE
    return _SPINS_BESIDE_OTHER_WORK
