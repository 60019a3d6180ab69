"""Tries an expression of the user's in a child process, where it can be stopped if it runs away."""

import os
import signal
import warnings
from collections.abc import Callable
from contextlib import suppress

CPU_SECONDS, MEMORY_BYTES = 3, 512 << 20
LIMITS = f"{CPU_SECONDS} seconds or {MEMORY_BYTES >> 20} MB"
_OUT_OF_MEMORY = 3
# A child that waits for a lock of one of its parent's threads uses no CPU, and would never end.
_LONGEST_WAIT_SECONDS = 60


def _ran_out_of_memory(error: BaseException | None) -> bool:
    """A library may have wrapped the error in one of its own."""
    if error is None:
        return False
    return isinstance(error, MemoryError) or _ran_out_of_memory(error.__context__)


def _try(job: Callable[[], object], memory_in_use: int) -> int:
    import resource

    for number in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    signal.alarm(_LONGEST_WAIT_SECONDS)
    with suppress(ValueError, OSError):  # There is a lower limit already.
        resource.setrlimit(resource.RLIMIT_AS, (memory_in_use + MEMORY_BYTES,) * 2)
    try:
        job()
    except Exception as error:
        if _ran_out_of_memory(error):
            return _OUT_OF_MEMORY
    return 0


def runs_away(job: Callable[[], object]) -> bool:
    """Whether the job exceeds `LIMITS`. Its other errors are left for the real call to raise."""
    import psutil

    if not hasattr(os, "fork"):
        return False
    memory_in_use = psutil.Process().memory_info().vms
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
    except OSError:  # The system allows no further process, which says nothing of the job.
        return False
    if not child:
        status = 0
        try:
            status = _try(job, memory_in_use)
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (_OUT_OF_MEMORY, -signal.SIGPROF)
