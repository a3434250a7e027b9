"""The threads that serve channels, deliver results and complete futures."""

import queue
import threading
from collections.abc import Callable

Job = Callable[[], object]

current = threading.local()


def in_callback() -> bool:
    return hasattr(current, "is_worker")


class Worker:
    """A thread that runs jobs in order, and starts with the first. Unlike an executor's, it does not hold up the
    interpreter's exit."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._lock = threading.Lock()
        self._stopped = False
        self._queued = self._finished = 0

    def _serve(self) -> None:
        current.is_worker = True
        while job := self._jobs.get():
            job()
            del job  # it may hold tensors
            self._finished += 1

    def run(self, job: Job) -> None:
        with self._lock:
            # A future's callback may wait for another future, which would never come up behind it.
            if not self._stopped and threading.current_thread() is not self._thread:
                if self._thread.ident is None:
                    self._thread.start()
                self._queued += 1
                return self._jobs.put(job)
        job()

    def fence(self) -> threading.Event | None:
        """An event that is set once the jobs so far have run. None if they already have."""
        if self._queued <= self._finished:
            return None
        self.run((event := threading.Event()).set)
        return event

    def stop(self, wait: bool = True) -> None:
        with self._lock:
            self._stopped = True
            self._jobs.put(None)
        if wait and self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()
