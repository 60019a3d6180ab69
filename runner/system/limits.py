"""Tests in a child process whether a user's template or interpolation exhausts time or memory."""

import os
import signal
import warnings
from collections.abc import Callable
from contextlib import suppress

CPU_SECONDS = 3
MEMORY_BYTES = 512 << 20
LIMITS = f"{CPU_SECONDS} seconds or {MEMORY_BYTES >> 20} MB"
_OUT_OF_MEMORY = 3
# A child that waits for a lock of one of its parent's threads uses no CPU, and would never end.
_LONGEST_WAIT_SECONDS = 60


def _ran_out_of_memory(error: BaseException | None) -> bool:
    """Returns whether the error is a `MemoryError`, or was raised while one was being handled."""
    if error is None:
        return False
    return isinstance(error, MemoryError) or _ran_out_of_memory(error.__context__)


def _run_with_limits(job: Callable[[], object], memory_in_use: int) -> int:
    """Limits this process's CPU time and memory, runs the job, and returns an exit status."""
    import resource

    for number in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    signal.alarm(_LONGEST_WAIT_SECONDS)
    memory_limit = memory_in_use + MEMORY_BYTES
    with suppress(ValueError, OSError):  # This fails if a lower limit is already in force.
        resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
    try:
        job()
    except Exception as error:
        if _ran_out_of_memory(error):
            return _OUT_OF_MEMORY
    return 0


def exceeds_limits(job: Callable[[], object]) -> bool:
    """Runs the job in a forked process, and returns whether it exceeded the time or memory limit.

    Any other error of the job is ignored here, since the caller's real call will raise it.
    """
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
            status = _run_with_limits(job, memory_in_use)
        finally:
            os._exit(status)
    _, wait_status = os.waitpid(child, 0)
    return os.waitstatus_to_exitcode(wait_status) in (_OUT_OF_MEMORY, -signal.SIGPROF)
