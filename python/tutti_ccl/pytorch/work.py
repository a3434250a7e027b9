"""What PyTorch waits on."""

import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import Error
from .staging import NO_COPIES, Staging

Job = Callable[[], object]


class Worker:
    """A thread that runs jobs in order, and starts with the first. Unlike an executor's, it does not hold up the
    interpreter's exit."""

    current = threading.local()

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._starting = threading.Lock()
        self._stopped = False

    def _serve(self) -> None:
        Worker.current.worker = self
        while job := self._jobs.get():
            job()
            del job  # it may hold tensors

    def run(self, job: Job) -> None:
        with self._starting:
            # A future's callback may wait for another future, which would never come up behind it.
            if not self._stopped and getattr(Worker.current, "worker", None) is not self:
                if self._thread.ident is None:
                    self._thread.start()
                return self._jobs.put(job)
        job()

    def stop(self) -> None:
        with self._starting:
            self._stopped = True
            self._jobs.put(None)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()


class Pending(Protocol):
    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> None: ...


def in_call(error: Error, call: str, group: str) -> Error:
    """The library knows neither the user's call nor, at times, the group."""
    return type(error)(f'{call} in process group "{group}": {error}')


class Work(dist.Work):
    call = group = ""
    limit: float | None = None  # the call's own timeout
    _future: Any = None
    _waited = False

    def __init__(self, pending: Pending, staging: Staging, outputs: list[Tensor], later: Callable[[Job], None]) -> None:
        """`later` runs a job that waits for this work, on some other thread."""
        super().__init__()
        self.pending, self._staging, self._outputs, self._later = pending, staging, outputs, later

    def deliver_unasked(self) -> None:
        """Results that go through a copy must arrive even if nobody waits."""
        if self._staging.results and not self.is_completed():
            self._later(self._try)

    def _finish(self, timeout: float | None = None) -> list[Tensor]:
        try:
            self.pending.wait(timeout or self.limit)
        except Error as error:
            raise in_call(error, self.call, self.group) from None
        if self._staging.results:
            self._staging.deliver()
        return self._outputs

    def _try(self) -> Error | None:
        try:
            self._finish()
        except Error as error:
            return error
        return None

    def _await_future(self) -> None:
        """Completing it here would run its callbacks out of order. A callback itself cannot wait for its own thread."""
        if self._future is not None and not hasattr(Worker.current, "worker"):
            self._future.wait()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._finish(timeout.total_seconds() if timeout else None)
        self._waited = True
        self._await_future()
        return True

    def exception(self) -> Error | None:
        return self._try() if self.pending.done() else None

    def is_completed(self) -> bool:
        done = self.pending.done()
        if done:
            self._try()  # delivers the results
        return done

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        if (peer := getattr(self.pending, "peer", None)) is None:
            raise Error("only a receive that has ended has a source rank")
        return int(peer)

    _source_rank = source_rank

    def get_future(self, prepare: Callable[[Any], object] | None = None) -> "torch.futures.Future[list[Tensor]]":
        """`prepare` sees the future before it can complete."""
        if self._future is None:
            # DDP's C++ sees the error of a callback, but takes that of set_exception for a value.
            trigger: torch.futures.Future[None] = torch.futures.Future()
            self._future = self._value = trigger.then(lambda _: self._finish())
            if prepare:
                self._future = prepare(self._value)
            self._later(lambda: trigger.set_result(None))
            if self._waited:
                self._await_future()
        return self._value


class Nothing:
    def done(self) -> bool:
        return True

    def wait(self, timeout: float | None = None) -> None:
        pass


class Ended(Work):
    """A call that succeeded before it returned."""

    pending, _staging = Nothing(), NO_COPIES

    def __init__(self, outputs: list[Tensor], later: Callable[[Job], None]) -> None:
        """Its future still completes on another thread, since the profiler takes that as the mark of a collective."""
        dist.Work.__init__(self)
        self._outputs, self._later = outputs, later

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._waited = True
        self._await_future()
        return True
