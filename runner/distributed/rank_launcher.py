"""Starts a rank for each device of this machine, when no launcher such as torchrun has.

Torch's elastic launcher starts and watches the ranks. It runs in a child process, because it
blocks, imports torch, and changes the signal handlers and the environment of its process.
"""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from runner.config.schema import Hardware
from runner.distributed.ranks import is_sharded, launched_size, on_rank_zero
from runner.errors import REPORTED_ERRORS, Interrupted, RunFailed, RunnerError, UserError
from runner.system import processes, signals
from runner.system.imports import environment_variable

T = TypeVar("T")
# Once a rank has exited with an error, the launcher stops the others. The rank first leaves them
# this long to fail by themselves, as rank 0 may still be saving the run's summary.
_SECONDS_TO_LINGER = 3


def must_start_ranks(hardware: Hardware) -> bool:
    """Returns whether the recipe asks for several processes, and no launcher has started them."""
    return hardware.devices * hardware.nodes > 1 and launched_size() == 1


def _rank_main(job: Callable[[], Any], folder: Path) -> None:
    """Runs the job on one rank, and leaves its result or its error in `folder`."""
    processes.set_up_child()
    outcome = processes.outcome_of(job)
    for number in signals.STOPPING:
        signal.signal(number, signal.SIG_IGN)
    unfinished = folder / f"rank-{os.environ['RANK']}"
    unfinished.write_bytes(pickle.dumps(outcome))
    unfinished.rename(unfinished.with_suffix(".outcome"))
    if isinstance(outcome, REPORTED_ERRORS):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        deadline = time.monotonic() + _SECONDS_TO_LINGER
        while len(list(folder.glob("*.outcome"))) < launched_size() and time.monotonic() < deadline:
            time.sleep(0.05)
        os._exit(1)  # An orderly exit could wait for a collective call that never completes.


def _root_cause(errors: dict[int, RunnerError]) -> RunnerError:
    """Picks, from the errors of several ranks, the one that most likely caused the others.

    Once one rank has failed, the others fail only because their connections break.
    """

    def likelier_cause_first(rank: int) -> tuple[bool, bool]:
        error = errors[rank]
        return not isinstance(error, processes.ChildDied), "gloo" in str(error).lower()

    rank = min(errors, key=likelier_cause_first)
    error = errors[rank]
    return error if isinstance(error, UserError) else RunFailed(f"Rank {rank}: {error}")


def _pass_on_to_ranks(number: int, frame: object) -> None:
    ranks = multiprocessing.active_children()
    if not ranks:
        raise Interrupted(f"Interrupted. {signals.HOW_TO_CONTINUE}", number)
    for rank in ranks:
        rank.terminate()


def _launch(job: Callable[[], T], hardware: Hardware) -> T:
    """Has the elastic launcher run the job on every rank, and returns rank 0's result."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    logging.getLogger("torch").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    outcomes: dict[int, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        # The config asks whether there is a GPU, and asking CUDA itself would rule out forking.
        with environment_variable("PYTORCH_NVML_BASED_CUDA_CHECK", "1"):
            config = LaunchConfig(
                min_nodes=1,
                max_nodes=1,
                nproc_per_node=hardware.devices,
                run_id=Path(folder).name,
                rdzv_backend="c10d",
                rdzv_endpoint="127.0.0.1:0",
                local_addr="127.0.0.1",
                max_restarts=0,
                start_method="fork" if processes.can_fork(hardware.device == "cpu") else "spawn",
                logs_specs=DefaultLogsSpecs(log_dir=folder),
                # On a signal of its own, it would kill ranks that take over 30 seconds to save.
                signals_to_handle="SIGQUIT",
            )
        try:
            with signals.handling(signals.STOPPING, _pass_on_to_ranks):
                elastic_launch(config, _rank_main)(job, Path(folder))
        except ChildFailedError as failed:
            for rank, failure in failed.failures.items():
                outcomes[rank] = processes.ChildDied.with_code(failure.exitcode)
        for file in sorted(Path(folder).glob("*.outcome"), key=os.path.getmtime):
            outcomes[int(file.stem.removeprefix("rank-"))] = pickle.loads(file.read_bytes())
    return _result_of(outcomes)


def _result_of(outcomes: dict[int, Any]) -> Any:
    """Returns rank 0's result, or raises the error that ended the job."""
    errors = {rank: each for rank, each in outcomes.items() if isinstance(each, RunnerError)}
    stops = [each for each in outcomes.values() if isinstance(each, Interrupted)]
    # The launcher stops the other ranks after a failure, and that is no interruption by the user.
    if stops and not isinstance(next(iter(outcomes.values())), RunnerError):
        raise stops[0]
    if errors:
        raise _root_cause(errors)
    return outcomes[0]


def start_ranks(job: Callable[[], Any], hardware: Hardware) -> processes.Child:
    """Starts the job on every rank. The returned process's outcome is rank 0's, or an error."""
    if hardware.nodes > 1:
        raise UserError(
            "hardware.nodes: start the job with torchrun, or hydra/launcher=submitit_slurm."
        )
    return processes.Child(partial(_launch, job, hardware), hardware.device == "cpu")


def run_on_each_device(job: Callable[[], T], hardware: Hardware) -> T:
    """Runs the job on every rank, and returns rank 0's result. Any failure ends all the ranks."""
    launcher = start_ranks(job, hardware)
    try:
        with signals.deferring([launcher]) as request:
            outcome = launcher.outcome()
    finally:
        launcher.join(patience=5)
    if isinstance(outcome, Interrupted):
        raise Interrupted(str(outcome), request.number or outcome.signal_number)
    if isinstance(outcome, RunnerError):
        if request.number and "SIGTERM" in str(outcome):  # A rank had not yet set its handlers.
            raise Interrupted(f"Interrupted. {signals.HOW_TO_CONTINUE}", request.number)
        raise outcome
    return outcome


def with_sharding_ranks(work: Callable[[], T], hardware: Hardware) -> T:
    """Runs `work`, which loads a finished model: here, or on rank 0 if it needs ranks started."""
    if not (is_sharded(hardware) and must_start_ranks(hardware)):
        return work()
    launcher = start_ranks(partial(on_rank_zero, hardware, work), hardware)
    try:
        return launcher.result()
    finally:  # This work has no step to finish, so an interrupt stops it at once.
        launcher.signal(signal.SIGTERM)
        launcher.join(patience=5)
