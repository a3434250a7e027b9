"""What PyTorch waits on."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import Error, Timeout
from .staging import NO_COPIES, Staging
from .workers import Call, Completer, Job, in_callback

# Runs a job on some other thread, once the call has ended or a number of seconds have passed.
After = Callable[[Call, Job, float | None], None]
numbers = itertools.count()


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

    def __init__(self, pending: Pending, staging: Staging, outputs: list[Tensor], after: After) -> None:
        super().__init__()
        self.pending, self._staging, self._outputs, self._after = pending, staging, outputs, after
        self.number = next(numbers)

    def when_ended(self, job: Job) -> None:
        self._after(self, job, None)

    def ends_within(self, seconds: float) -> bool:
        with suppress(Error):
            self.pending.wait(seconds)
        return self.pending.done()

    def has_results_to_deliver(self) -> bool:
        return bool(self._staging.results)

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

    def _outcome(self) -> list[Tensor]:
        if not self.pending.done():
            late = Timeout(f"the wait timed out after {self.limit:g} s, and the call is still running")
            raise in_call(late, self.call, self.group)
        return self._finish()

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
            self._value = value = trigger.then(lambda _: self._outcome())
            self._future = prepare(value) if prepare else value
            self._after(self, lambda: trigger.set_result(None), self.limit)
            if self._waited:
                self._await_future()
        return self._value


def deliver_ended(completer: Completer) -> None:
    """As with Gloo, the results of earlier calls are in place after a barrier, though nobody has waited for them."""
    for work in completer.calls():
        if isinstance(work, Work) and work.has_results_to_deliver():
            work.is_completed()


class Barrier(Work):
    def __init__(self, pending: Pending, completer: Completer) -> None:
        super().__init__(pending, NO_COPIES, [], completer.after)
        self._completer = completer

    def _finish(self, timeout: float | None = None) -> list[Tensor]:
        outputs = super()._finish(timeout)
        deliver_ended(self._completer)
        return outputs


class Nothing:
    def done(self) -> bool:
        return True

    def wait(self, timeout: float | None = None) -> None:
        pass


class Ended(Work):
    """A call that succeeded before it returned."""

    pending, _staging = Nothing(), NO_COPIES

    def __init__(self, outputs: list[Tensor], after: After) -> None:
        """Its future still completes on another thread, since the profiler takes that as the mark of a collective."""
        dist.Work.__init__(self)
        self._outputs, self._after, self.number = outputs, after, next(numbers)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._waited = True
        self._await_future()
        return True
