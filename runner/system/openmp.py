"""How long an idle OpenMP thread spins before it sleeps.

By default it spins for long, on a core that the thread it waits for may need. But each sleep has to
be woken from, which takes a tenth of a step on a virtual machine that is otherwise idle.
"""

import re
from contextlib import suppress
from pathlib import Path

# Work that starts later must not make the run collapse, so even the first is short.
_ALONE, _BESIDE_OTHER_WORK = 3000, 1000


def spin_count(load: Path = Path("/proc/loadavg")) -> int:
    with suppress(OSError):
        if re.search(r" 1/", load.read_text()):  # Linux counts the running threads there.
            return _ALONE
    return _BESIDE_OTHER_WORK
