"""The threads that serve channels and complete futures."""

import bisect
import math
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

Job = Callable[[], object]
# How long the wait for one call may hold up a job for an earlier one.
WAIT_SLICE = 0.01

current = threading.local()


def in_callback() -> bool:
    return hasattr(current, "worker")


class Worker:
    """A thread that runs jobs in order, and starts with the first. Unlike an executor's, it does not hold up the
    interpreter's exit."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._lock = threading.Lock()
        self._stopped = False

    def _serve(self) -> None:
        current.worker = self
        while job := self._jobs.get():
            job()
            del job  # it may hold tensors

    def _enqueue(self, job: Job) -> None:
        self._jobs.put(job)

    def run(self, job: Job) -> None:
        with self._lock:
            # A future's callback may wait for another future, which would never come up behind it.
            if not self._stopped and threading.current_thread() is not self._thread:
                if self._thread.ident is None:
                    self._thread.start()
                return self._enqueue(job)
        job()

    def stop(self, wait: bool = True) -> None:
        with self._lock:
            self._stopped = True
            self._jobs.put(None)
        if wait and self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()


class Call(Protocol):
    number: int  # in the order of issue

    def ends_within(self, seconds: float) -> bool: ...


@dataclass(eq=False)
class Continuation:
    """A job for when a call has ended, or for a deadline if that comes first."""

    call: Call
    job: Job
    deadline: float

    def is_due(self, patience: float) -> bool:
        return self.call.ends_within(patience) or time.monotonic() >= self.deadline

    def __call__(self) -> None:
        while not self.is_due(WAIT_SLICE):
            pass
        self.job()


class Completer(Worker):
    """Runs the continuations of a group's collectives in the order of the calls, whatever order they were added in."""

    def __init__(self) -> None:
        super().__init__("tutti futures")
        self._waiting: list[Continuation] = []

    def after(self, call: Call, job: Job, limit: float | None) -> None:
        self.run(Continuation(call, job, time.monotonic() + (limit or math.inf)))

    def calls(self) -> list[Call]:
        return [waiting.call for waiting in self._waiting.copy()]

    def _enqueue(self, job: Job) -> None:
        assert isinstance(job, Continuation)
        bisect.insort(self._waiting, job, key=lambda waiting: waiting.call.number)
        super()._enqueue(self._run_one)

    def _due(self) -> Continuation | None:
        if (first := self._waiting[0]).is_due(WAIT_SLICE):
            return first
        now = time.monotonic()
        return next((waiting for waiting in self._waiting.copy() if waiting.deadline <= now), None)

    def _run_one(self) -> None:
        while not (due := self._due()):
            pass
        due.job()
        with self._lock:
            self._waiting.remove(due)
