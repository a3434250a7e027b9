"""The exceptions. Each one's text is the library's diagnosis."""


class Error(RuntimeError):
    """The base of the others, and what a failure of the system or of the library itself raises."""


class ArgumentError(Error, ValueError):
    """A call was refused before it sent or wrote anything. The communicator is still usable."""


class UsageError(Error):
    """The ranks' calls disagree, or the communicator is closed."""


class RemoteError(Error):
    """Another rank died, aborted or cannot be reached."""


class Timeout(Error, TimeoutError):
    """A rank was later than the timeout allows."""
