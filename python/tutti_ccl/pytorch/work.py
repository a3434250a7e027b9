"""What PyTorch waits on."""

import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import Error
from .staging import Staging

Job = Callable[[], object]


class Worker:
    """A thread that runs jobs in order. Unlike an executor's, it does not hold up the interpreter's exit."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._stopped = False
        self._thread.start()

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # it may hold tensors

    def run(self, job: Job) -> None:
        # A future's callback may wait for another future, which would never come up behind it.
        if self._stopped or threading.current_thread() is self._thread:
            job()
        else:
            self._jobs.put(job)

    def stop(self) -> None:
        self._stopped = True
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()


class Pending(Protocol):
    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> None: ...


class Work(dist.Work):
    def __init__(self, pending: Pending, staging: Staging, outputs: list[Tensor], later: Callable[[Job], None]) -> None:
        """`later` runs a job that waits for this work, on some other thread."""
        super().__init__()
        self._pending, self._staging, self._outputs, self._later = pending, staging, outputs, later
        self._delivering = threading.Lock()
        self._future: torch.futures.Future[list[Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._pending.wait(timeout.total_seconds() if timeout else None)
        if self._staging.results:
            with self._delivering:
                self._staging.deliver()
        return True

    def exception(self) -> Error | None:
        try:
            if self._pending.done():
                self.wait()
        except Error as error:
            return error
        return None

    def is_completed(self) -> bool:
        done = self._pending.done()
        if done:
            self.exception()  # delivers the results
        return done

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        if self._future is None:
            # DDP's C++ sees the error of a callback, but takes that of set_exception for a value.
            trigger: torch.futures.Future[None] = torch.futures.Future()
            self._future = trigger.then(lambda _: self.result())
            self._later(lambda: trigger.set_result(None))
        return self._future
