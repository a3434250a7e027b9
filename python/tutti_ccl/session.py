"""A communicator's life, and how its calls are issued. communicator.py adds the collectives."""

import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_void_p
from types import TracebackType
from typing import Any, TypeVar

from .errors import ArgumentError, Error, UsageError
from .library import IN_PROGRESS, check, library, on_host, settings
from .stream import Loan, Stream, Work

# A function, its arguments short of the communicator and stream, and the buffers that they point into.
Call = tuple[Callable[..., int], tuple[Any, ...], object]
Self = TypeVar("Self", bound="Session")


def state_of(handle: int | None) -> int:
    state = c_int()
    check(library().ncclCommGetAsyncError(handle, byref(state)))
    return state.value


def settle(handle: int | None, meanwhile: Callable[[], None] | None = None) -> None:
    """Waits for a non-blocking init, split or shrink, where Ctrl-C can end the wait."""
    nap = 1e-4
    try:
        while (state := state_of(handle)) == IN_PROGRESS:
            if meanwhile:
                meanwhile()
            time.sleep(nap)
            nap = min(nap * 1.25, 0.02)
    except BaseException:
        library().ncclCommAbort(handle)
        raise
    check(state, handle)


def release(handle: int, stream: Stream, issuing: "threading.RLock") -> None:
    """Ends a communicator without waiting for any peer. Only an unfinished call makes that an abort."""
    if stream.is_inherited():
        return
    is_free = issuing.acquire(blocking=False)
    is_idle = is_free and stream.poll(stream.mark()) != IN_PROGRESS
    (library().ncclCommDestroy if is_idle else library().ncclCommAbort)(handle)
    stream.return_loans()
    if is_free:
        issuing.release()


class Session:
    rank: int
    size: int
    _settings: Mapping[str, object] = {}
    _meanwhile: Callable[[], None] | None = None  # runs while the ranks gather

    def _configure(self, timeout: float | None, interruptible: bool) -> None:
        if timeout is not None and not 0 < timeout < math.inf:
            raise ArgumentError(f"the timeout is {timeout}, but must be a positive number of seconds, or None")
        self._timeout, self._interruptible = timeout, interruptible

    def _open(self, begin: Callable[[object], int], parent: int | None = None) -> bool:
        """`begin` starts making the communicator in the place that it is given. False if this rank gets none."""
        place = c_void_p()
        try:
            with on_host(), settings({"TUTTI_TIMEOUT": self._timeout and f"{self._timeout:f}", **self._settings}):
                check(begin(byref(place)))
            if parent:
                settle(parent)
            if not place.value:
                return False
            settle(place.value, self._meanwhile)
            self._stream: Stream | None = Stream()
        except BaseException:
            library().ncclCommAbort(place)
            raise
        rank, size = c_int(), c_int()
        check(library().ncclCommUserRank(place, byref(rank)) or library().ncclCommCount(place, byref(size)))
        self.rank, self.size = rank.value, size.value
        self._handle = place.value
        self._issuing = threading.RLock()
        self._group: tuple[list[Call], Work] | None = None
        self._release = weakref.finalize(self, release, self._handle, self._stream, self._issuing)
        return True

    def _live_stream(self) -> Stream:
        if (stream := self._stream) is None:
            raise UsageError("the communicator is closed")
        return stream

    def _call(self, wait: bool, buffers: object, function: Callable[..., int], *arguments: Any) -> Work:
        with self._issuing:
            if self._group:
                self._group[0].append((function, arguments, buffers))
                return self._group[1]
            work = Work(self)
            self._issue([(function, arguments, buffers)], work, wait)
        if wait:
            work.wait()
        return work

    def _issue(self, calls: list[Call], work: Work, wait: bool) -> None:
        stream = self._live_stream()
        if wait and not self._interruptible:
            check(self._submit(calls, None))
            work._start(None)
            return
        if stream.is_inherited():
            raise UsageError("a forked child cannot use its parent's communicator")
        stream.return_loans()
        loan = Loan(calls)
        try:
            stream.loans.append(loan)
            check(self._submit(calls, stream.handle))
        finally:
            loan.mark = stream.mark()
        work._start(stream, loan.mark)

    def _submit(self, calls: list[Call], stream: c_void_p | None) -> int:
        if len(calls) == 1:
            function, arguments, _ = calls[0]
            return function(*arguments, self._handle, stream)
        try:
            library().ncclGroupStart()
            for function, arguments, _ in calls:
                if function(*arguments, self._handle, stream):
                    break
        except BaseException:
            library().tuttiBarrier(None, None)  # a refused call makes the library drop the half-made group
            raise
        finally:
            result: int = library().ncclGroupEnd()
        return result

    @contextmanager
    def group(self, *, wait: bool = True) -> Iterator[Work]:
        """The calls inside start together at the end, and share one Work. An exception inside drops them all."""
        with self._issuing:
            if self._group:
                yield self._group[1]
                return
            calls: list[Call] = []
            work = Work(self)
            try:
                self._group = calls, work
                yield work
            finally:
                self._group = None
            self._issue(calls, work, wait)
        if wait:
            work.wait()

    def check(self) -> None:
        """Raises the communicator's failure, if it has one."""
        self._live_stream()
        check(state_of(self._handle), self._handle)

    def close(self) -> None:
        """Waits for this rank's calls, and frees the communicator. Errors are left to each call's Work."""
        if (stream := self._stream) is not None and not stream.is_inherited():
            everything = Work(self)
            everything._start(stream, stream.mark())
            with suppress(Error):
                everything.wait()
        self._leave()

    def _leave(self) -> None:
        self._stream = None
        self._release()

    def abort(self) -> None:
        """Ends this rank's calls at once, from any thread. The other ranks get a RemoteError."""
        if self._release.alive:
            library().ncclCommAbort(self._handle)
        self._leave()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        if kind:
            self._leave()
        else:
            self.close()
