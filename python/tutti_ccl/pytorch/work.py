"""What PyTorch waits on."""

import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import Error
from .staging import NO_COPIES, Staging
from .workers import Job, in_callback

Runner = Callable[[Job], None]


class Pending(Protocol):
    def done(self) -> bool: ...
    def _has_succeeded(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> None: ...


def in_call(error: Error, call: str, group: str) -> Error:
    """The library knows neither the user's call nor, at times, the group."""
    return type(error)(f'{call} in process group "{group}": {error}')


class Work(dist.Work):
    call = group = ""
    limit: float | None = None  # the call's own timeout
    _future: Any = None
    _waited = False

    def __init__(
        self, pending: Pending, staging: Staging, outputs: list[Tensor], later: Runner, unasked: Runner
    ) -> None:
        """Each runs a job that waits for this work, on another thread: `later` for its future, `unasked` for others."""
        super().__init__()
        self.pending, self._staging, self._outputs = pending, staging, outputs
        self._later, self._unasked = later, unasked

    def when_ended(self, job: Job) -> None:
        """The call's own timeout does not apply."""

        def wait_and_run() -> None:
            with suppress(Error):
                self.pending.wait()
            job()

        self._unasked(wait_and_run)

    def deliver_unasked(self) -> None:
        """Results that go through a copy must arrive even if nobody waits."""
        if self._staging.results and not self.is_completed():
            self.when_ended(self._try)

    def _finish(self, timeout: float | None = None) -> list[Tensor]:
        try:
            self.pending.wait(timeout or self.limit)
        except Error as error:
            raise in_call(error, self.call, self.group) from None
        if self._staging.results:
            self._staging.deliver()
        return self._outputs

    def _try(self) -> RuntimeError | None:
        try:
            self._finish()
        except RuntimeError as error:  # the library's, or PyTorch's refusal to write to an output
            return error
        return None

    def _await_future(self) -> None:
        """Completing it here would run its callbacks out of order. A callback itself cannot wait for its own thread."""
        if self._future is not None and not in_callback():
            with suppress(RuntimeError):  # the call has succeeded, but its future may have timed out before
                self._future.wait()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._finish(timeout.total_seconds() if timeout else None)
        self._waited = True
        self._await_future()
        return True

    def exception(self) -> RuntimeError | None:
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
            self._value = value = trigger.then(lambda _: self._finish())
            self._future = prepare(value) if prepare else value
            self._later(lambda: trigger.set_result(None))
            if self._waited:
                self._await_future()
        return self._value


class Barrier(Work):
    """As with Gloo, the results of earlier calls are in place when it ends, though nobody has waited for them."""

    delivered: threading.Event | None = None

    def _finish(self, timeout: float | None = None) -> list[Tensor]:
        outputs = super()._finish(timeout)
        if self.delivered:
            self.delivered.wait()
        return outputs


class Nothing:
    def done(self) -> bool:
        return True

    def _has_succeeded(self) -> bool:
        return True

    def wait(self, timeout: float | None = None) -> None:
        pass


class Ended(Work):
    """A call that succeeded before it returned."""

    pending, _staging = Nothing(), NO_COPIES

    def __init__(self, outputs: list[Tensor], later: Runner) -> None:
        """Its future still completes on another thread, since the profiler takes that as the mark of a collective."""
        dist.Work.__init__(self)
        self._outputs, self._later = outputs, later

    def when_ended(self, job: Job) -> None:
        job()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._waited = True
        self._await_future()
        return True
