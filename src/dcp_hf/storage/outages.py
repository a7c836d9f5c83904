"""This module is the retry policy of all remote stores. It waits out an outage, up to a limit.

All requests of a process to one bucket or host share an `Endpoint`. It logs that they are waiting,
once for all of them. When one request gives up, the endpoint counts as down and the others stop
waiting too, so that queued requests and clean-up calls do not each wait for a further period. The
next load or save waits again.
"""

import logging
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from dcp_hf.errors import Error, printable
from dcp_hf.storage import credentials, faults

_Result = TypeVar("_Result")

logger = logging.getLogger(__name__)

# A request is repeated for this long, which covers a two-minute outage and the store's recovery.
PATIENCE_SECONDS = 180.0
# A rate limit is waited out for this long, which is two of the Hub's windows of five minutes.
RATE_LIMIT_SECONDS = 630.0
# This applies to failures that are more often a mistake than an outage, such as an unknown host.
BRIEF_SECONDS = 2.0
# An outage can delay a request by about this much. Ranks that wait for each other allow for it.
LONGEST_SECONDS = 300
# These are the first and the longest pause between two attempts.
PAUSE_SECONDS = (0.1, 5.0)
# Waiting is logged once it has lasted for the first of these, and then at intervals of the second.
NOTICE_SECONDS = (2.0, 30.0)
# An endpoint stays down until it answers, or until no request to it has failed for this long.
DOWN_SECONDS = 60.0

_endpoints: dict[str, "Endpoint"] = {}
# This guards the endpoints' state, and wakes the requests that are pausing.
_changed = threading.Condition()


class Endpoint:
    """An `Endpoint` holds what this process knows of one bucket or host. Any thread may use it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._has_answered = False
        self._down_until = self._skip_until = self._cut_off_until = 0.0
        # This is set if a load or a save has begun since the endpoint was last found to be down.
        self._is_resumed = False
        self._logged_at: float | None = None
        # This is how long the last attempt took to fail, if none has been answered since.
        self._failure_took, self._last_failure = 0.0, ""
        self._interrupts = 0
        # `watching` tracks the requests under way, and when one last began from idle or ended.
        self._watched: set[object] = set()
        self._active_at, self._watcher = 0.0, threading.Lock()
        # This is when the last outage that was logged came to an end.
        self._recovered_at = 0.0

    def retrying(
        self, call: Callable[[], _Result], secrets: Iterable[str] = (), *, optional: bool = False
    ) -> _Result:
        """Calls `call` until it succeeds, fails for good, or has failed for too long.

        `call` must be safe to repeat even if an attempt that failed has taken effect. If the
        answer is `optional`, a server that has never been reached is tried only for a moment: a
        cluster may be cut off from it for good.

        Any final failure but an `Error` becomes an `OSError` whose `strerror` has no `secrets`:
        `FileNotFoundError` for 404, `PermissionError` for 401, 403 or no credentials,
        `FileExistsError` for a failed precondition, and `faults.Unavailable` for an outage.
        """
        is_cut_off = optional and not self._has_answered and time.monotonic() < self._cut_off_until
        if is_cut_off or time.monotonic() < self._skip_until:
            raise faults.Unavailable(self._last_failure)
        attempts = _Attempts(self._interrupts, optional=optional)
        try:
            while True:
                started = time.monotonic()
                try:
                    result = call()
                except Error:
                    raise
                except Exception as cause:
                    answer = credentials.scrub(faults.describe(cause), secrets)
                    failure = self._pause(attempts, cause, answer, started)
                else:
                    self._record_answer(attempts)
                    return result
                # Raised out here, it has no `__context__` that could show credentials.
                if failure:
                    raise failure
        except KeyboardInterrupt:
            stop_waiting()
            raise

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Logs it if no request in such a block ends for a long time, even though none has failed.

        A client notices silence only once a body is sent, so an upload may stall for minutes.
        """
        if not self._watched:
            self._active_at = time.monotonic()
        self._watched.add(request := object())
        if self._watcher.acquire(blocking=False):
            # No thread can be started once the interpreter is shutting down.
            with suppress(RuntimeError):
                threading.Thread(target=self._watch, name="dcp-hf-watch", daemon=True).start()
        try:
            yield
        finally:
            self._active_at = time.monotonic()
            self._watched.discard(request)

    def _watch(self) -> None:
        while self._watched:
            time.sleep((interval := NOTICE_SECONDS[1]) / 10)
            with _changed:
                # Requests that fail are logged as they do, and with the store's answer.
                quiet = time.monotonic() - self._active_at
                since = time.monotonic() - (self._logged_at or 0)
                if self._watched and quiet > interval and since > 2 * interval:
                    self._logged_at = time.monotonic()
                    text = "dcp-hf: %s has finished no request for %.0f s. Waiting for it."
                    logger.warning(text, self.name, quiet)
        self._watcher.release()

    def _pause(
        self, attempts: "_Attempts", cause: Exception, answer: str, started: float
    ) -> OSError | None:
        """Waits until the next attempt is due. Returns what to raise if there is to be none."""
        if not faults.is_transient(cause):
            if faults.http_status(cause) or isinstance(cause, FileNotFoundError | FileExistsError):
                self._record_answer(attempts)
            return OSError(faults.error_number(cause), answer)
        self._has_answered |= bool(faults.http_status(cause))
        unreachable = not self._has_answered and (
            attempts.optional or faults.is_unknown_host(cause)
        )
        brief = unreachable or faults.needs_only_brief_retry(cause)
        took = time.monotonic() - started
        self._failure_took, self._last_failure = took, answer
        pause = attempts.next_pause(cause, took, brief=brief)
        with _changed:
            if pause is not None and not self._must_stop(attempts):
                # A request that was sent before an outage ended does not show a new one.
                if not brief and started > self._recovered_at:
                    self._log_waiting(attempts, cause, answer, pause)
                if not _changed.wait_for(lambda: self._must_stop(attempts), pause):
                    return None
            now = time.monotonic()
            if unreachable:
                self._cut_off_until = now + DOWN_SECONDS
            if not brief:
                self._mark_down()
        if faults.needs_only_brief_retry(cause):
            return OSError(faults.error_number(cause), answer)
        tried = f"; still so after {attempts.seconds:.0f} s" if attempts.seconds >= 1 else ""
        return faults.Unavailable(answer + tried)

    def _mark_down(self) -> None:
        """Stops all waiting for this endpoint. The caller holds `_changed`."""
        now = time.monotonic()
        self._down_until, self._is_resumed = now + DOWN_SECONDS, False
        # A silent store takes a whole timeout to fail each request, so few are sent.
        if self._failure_took > BRIEF_SECONDS:
            self._skip_until = now + min(self._failure_took, DOWN_SECONDS / 3)
        _changed.notify_all()

    def _must_stop(self, attempts: "_Attempts") -> bool:
        is_down = time.monotonic() < self._down_until
        # A caller that can do without the answer does not wait twice for one outage.
        is_given_up = is_down and (attempts.optional or not self._is_resumed)
        return is_given_up or attempts.interrupts != self._interrupts

    def _log_waiting(
        self, attempts: "_Attempts", cause: Exception, answer: str, pause: float
    ) -> None:
        """Logs a wait once it is long enough, and then at intervals for all requests together."""
        now, (delay, interval) = time.monotonic(), NOTICE_SECONDS
        if attempts.seconds + pause < delay:
            return
        attempts.was_logged = True
        if self._logged_at is not None and now - self._logged_at < interval:
            return
        self._logged_at = now
        if faults.http_status(cause) == 429:
            state, advice = "limits the rate of requests", f"Waiting {pause:.0f} s to try again."
        else:
            left = max(pause, PATIENCE_SECONDS - attempts.waited)
            state, advice = "is not answering", f"Waiting for it for up to {left:.0f} s more."
            if not self._has_answered:
                advice += " It has not answered this process yet: is the address right?"
        logger.warning("dcp-hf: %s %s (%s). %s", self.name, state, printable(answer), advice)

    def _record_answer(self, attempts: "_Attempts") -> None:
        """Marks the endpoint as up, and logs that if its outage was logged."""
        self._has_answered = True
        self._down_until = self._skip_until = self._failure_took = 0.0
        if attempts.was_logged:
            with _changed:
                if self._logged_at is not None:
                    self._logged_at, self._recovered_at = None, time.monotonic()
                    seconds = attempts.seconds
                    logger.warning("dcp-hf: %s answers again, after %.0f s.", self.name, seconds)


class _Attempts:
    """An `_Attempts` counts the failures of one request so far."""

    def __init__(self, interrupts: int, *, optional: bool) -> None:
        self.interrupts, self.optional, self.was_logged = interrupts, optional, False
        # These seconds count towards `PATIENCE_SECONDS` and `RATE_LIMIT_SECONDS` respectively.
        self.waited = self.throttled = 0.0
        self._count, self._began = 0, time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def next_pause(self, cause: Exception, took: float, *, brief: bool) -> float | None:
        """Counts a failed attempt. Returns the pause before the next, or None to give up."""
        first, longest = PAUSE_SECONDS
        pause = random.uniform(0.5, 1) * min(longest, first * 2 ** min(self._count, 16))
        self._count += 1
        retry_after = faults.retry_after(cause) or 0.0
        if brief:
            return (
                pause + retry_after if self.seconds + pause + retry_after < BRIEF_SECONDS else None
            )
        if faults.http_status(cause) == 429:
            # A store that names no time is asked less and less often.
            pause += retry_after or min(self.throttled / 4, 6 * longest)
            self.throttled += pause + took
            return pause if self.throttled <= RATE_LIMIT_SECONDS else None
        # What counts is when the attempt began, since a silent one may outlast the outage.
        if self.waited >= PATIENCE_SECONDS:
            return None
        pause += min(retry_after, PATIENCE_SECONDS - self.waited)
        # A long attempt was probably moving data for most of its time.
        self.waited += pause + (min(took, PATIENCE_SECONDS / 4) if self._count > 1 else 0)
        return pause


def endpoint(name: str, address: str = "") -> Endpoint:
    """Returns the endpoint that messages call `name`. `address` tells stores of one name apart."""
    return _endpoints.setdefault(f"{name} {address}", Endpoint(name))


def stop_waiting() -> None:
    """Ends the waits of all threads after Ctrl-C, which only the main thread receives.

    The clean-up calls that follow get one attempt each, until a store answers.
    """
    with _changed:
        for known in list(_endpoints.values()):
            known._interrupts += 1
            known._mark_down()


def resume_waiting() -> None:
    """Lets a new load or save wait out an outage, even just after a failure or Ctrl-C."""
    with _changed:
        for known in list(_endpoints.values()):
            known._is_resumed, known._skip_until = True, 0.0


def _renew_locks() -> None:
    """Gives a forked child new locks, since one of its parent's threads may have held the old."""
    global _changed
    _changed = threading.Condition()
    for known in _endpoints.values():
        known._watched, known._watcher = set(), threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)
