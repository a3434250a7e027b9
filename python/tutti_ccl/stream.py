"""Calls that run in the background, on a thread of the library's that needs no GIL."""

import math
import os
import threading
import time
from collections import deque
from ctypes import byref, c_uint64, c_void_p
from dataclasses import dataclass

from .errors import Timeout, UsageError
from .library import IN_PROGRESS, check, library

# Python runs its signal handlers between waits of this many seconds.
WAIT_SLICE = 0.05


@dataclass(slots=True)
class Loan:
    """Memory that the stream uses until it passes `mark`, whether or not the caller keeps it."""

    buffers: object
    mark: int | None = None


class Stream:
    def __init__(self) -> None:
        self.handle = c_void_p()
        self.loans: deque[Loan] = deque()
        self._loans_lock = threading.Lock()
        self._process = os.getpid()
        check(library().tuttiHostStreamCreate(byref(self.handle)))

    def __del__(self) -> None:
        if self.handle and not self.is_inherited():
            library().tuttiHostStreamDestroy(self.handle)

    def is_inherited(self) -> bool:
        """A forked child has the stream, but not its thread."""
        return self._process != os.getpid()

    def mark(self) -> int:
        mark = c_uint64()
        check(library().tuttiHostStreamMark(self.handle, byref(mark)))
        return mark.value

    def poll(self, mark: int, seconds: float = 0) -> int:
        """The result of the calls up to a mark, or IN_PROGRESS."""
        result: int = library().tuttiHostStreamWait(self.handle, mark, int(seconds * 1e9))
        return result

    def return_last_loan(self) -> None:
        with self._loans_lock:
            self.loans.pop()

    def return_loans(self) -> None:
        with self._loans_lock:
            while self.loans and (mark := self.loans[0].mark) is not None and self.poll(mark) != IN_PROGRESS:
                self.loans.popleft()


class Work:
    """A call, or a group of them. Leave its arrays alone until it is done."""

    __slots__ = ("_mark", "_owner", "_started", "_stream")

    def __init__(self, owner: object) -> None:
        self._owner = owner  # collecting the communicator would abort the call
        self._started = False
        self._stream: Stream | None = None
        self._mark = 0

    def _start(self, stream: Stream | None, mark: int = 0) -> None:
        self._stream, self._mark, self._started = stream, mark, True

    def done(self) -> bool:
        """Whether the call has ended, well or badly."""
        return self._started and (self._stream is None or self._stream.poll(self._mark) != IN_PROGRESS)

    def _has_succeeded(self) -> bool:
        return self._started and (self._stream is None or not self._stream.poll(self._mark))

    def wait(self, timeout: float | None = None) -> None:
        """Raises the call's error, if it has one. After a Timeout of this wait's own, or Ctrl-C, the call goes on."""
        if not self._started:
            raise UsageError("the call has not started: its group is still open, or was dropped")
        if self._stream is None:
            return
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            left = max(deadline - time.monotonic(), 0)
            result = self._stream.poll(self._mark, min(left, WAIT_SLICE))
            if result != IN_PROGRESS:
                break
            if not left:
                raise Timeout(f"the wait timed out after {timeout:g} s, and the call is still running")
        try:
            check(result)
        finally:
            self._stream.return_loans()
