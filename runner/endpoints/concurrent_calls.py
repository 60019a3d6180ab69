"""Makes many calls to an endpoint at once, repeats those that fail, and waits when told to."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from runner.endpoints.connection import CallFailed, RateLimited, Refused, number_from_environment
from runner.errors import RunFailed
from runner.system.console import log

T = TypeVar("T")
FIRST_WAIT_SECONDS = 0.5
"""The wait before a call's second attempt. It doubles with each further one."""
_ATTEMPTS = 4
_ATTEMPTS_IF_RATE_LIMITED = 8  # The waits add up to over a minute, the window of most limits.
_LONGEST_WAIT_SECONDS = 600
_MOST_FAILURES_IN_A_ROW = 16
_SECONDS_TO_FINISH = 30


class ConcurrentCalls(Generic[T]):
    """Runs `call` on each item, in as many threads as `RUNNER_ENDPOINT_CONCURRENCY` says.

    `call` stores its own result, so that whatever stops the job loses none. `has_succeeded` says
    that calls like these have worked before, so that refusals are the fault of single items.
    """

    def __init__(self, url: str, call: Callable[[T], None], has_succeeded: bool) -> None:
        self._url = url
        self._call = call
        self._left = deque[T]()
        self._failures: dict[T, str] = {}
        self._successes = int(has_succeeded)
        self._failures_in_a_row = 0
        self._resume_at = 0.0
        self._error: BaseException | None = None
        self._stop = threading.Event()

    def run(self, items: Sequence[T]) -> dict[T, str]:
        """Returns the cause for each item whose call kept failing."""
        self._left.extend(items)
        most = math.ceil(number_from_environment("RUNNER_ENDPOINT_CONCURRENCY", 16))
        ended = [threading.Event() for _ in range(min(most, len(items)))]
        for event in ended:
            threading.Thread(target=self._work, args=[event], daemon=True).start()
        try:
            for event in ended:
                event.wait()
        except KeyboardInterrupt:
            self._stop.set()
            log.info("Waiting for the calls that are under way; Ctrl-C again gives them up.")
            deadline = time.monotonic() + _SECONDS_TO_FINISH
            for event in ended:
                event.wait(max(0, deadline - time.monotonic()))
            raise
        if self._error:
            raise self._error
        return self._failures

    def _work(self, ended: threading.Event) -> None:
        try:
            while not self._stop.is_set() and (item := self._next_item()) is not None:
                self._call_until_done(item)
        except Exception as error:
            self._error = self._error or error
            self._stop.set()
        finally:
            ended.set()

    def _next_item(self) -> T | None:
        try:
            return self._left.popleft()
        except IndexError:
            return None

    def _wait_until(self, moment: float) -> bool:
        """Waits until then, and until any pause for all threads is over. False means to stop."""
        while (seconds := max(moment, self._resume_at) - time.monotonic()) > 0:
            if self._stop.wait(seconds):
                break
        return not self._stop.is_set()

    def _call_until_done(self, item: T) -> None:
        failed = Counter[type[CallFailed]]()
        successes_before = self._successes
        next_attempt = 0.0
        while self._wait_until(next_attempt):
            try:
                self._call(item)
            except RateLimited as failure:
                # While other calls get through, the limit only slows the job, and is no failure.
                if self._successes > successes_before:
                    successes_before, failed[RateLimited] = self._successes, 0
                failed[RateLimited] += 1
                if failed[RateLimited] == _ATTEMPTS_IF_RATE_LIMITED:
                    return self._give_up(item, failure)
                self._pause_all(failure, _backoff(failed[RateLimited]))
            except CallFailed as failure:
                failed[CallFailed] += 1
                if isinstance(failure, Refused) or failed[CallFailed] == _ATTEMPTS:
                    return self._give_up(item, failure)
                next_attempt = time.monotonic() + _backoff(failed[CallFailed])
            else:
                self._successes += 1
                self._failures_in_a_row = 0
                break
        return None

    def _pause_all(self, failure: RateLimited, otherwise: float) -> None:
        seconds = failure.seconds if failure.seconds and failure.seconds > 0 else otherwise
        if seconds > _LONGEST_WAIT_SECONDS:
            raise RunFailed(f"{self._url} asks to wait for {seconds:,.0f} s ({failure}).")
        self._resume_at = max(self._resume_at, time.monotonic() + seconds)

    def _give_up(self, item: T, failure: CallFailed) -> None:
        """Records a failure, and stops the job if the endpoint seems to fail on every item."""
        self._failures[item] = str(failure)
        if not (isinstance(failure, Refused) and self._successes):
            self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MOST_FAILURES_IN_A_ROW:
            self._stop.set()


def _backoff(failures: int) -> float:
    return FIRST_WAIT_SECONDS * 2 ** (failures - 1)
