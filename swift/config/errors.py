"""Errors that the command line prints without a traceback, each with its exit code."""


class SwiftError(Exception):
    """Its message says what happened, where, and how to fix it."""

    exit_code = 1


class UsageError(SwiftError, ValueError):
    """The flags, the data or the placement are wrong."""

    exit_code = 2


class EndedElsewhereError(SwiftError):
    """Another of the job's processes ended it, and this one takes over the exit code."""

    def __init__(self, exit_code: int, text: str) -> None:
        super().__init__(text)
        self.exit_code = exit_code


class Terminated(BaseException):
    """It is raised on SIGTERM. Like Ctrl-C it unwinds the stack, so that everything that was started is ended."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def outcome(error: BaseException | None) -> tuple[int, str]:
    """Returns the exit code and the final message of a job that ends in `error`."""
    match error:
        case None:
            return 0, ""
        case SwiftError():
            return error.exit_code, str(error)
        case KeyboardInterrupt():
            return 130, "stopped by Ctrl-C."
        case Terminated():
            return 143, "stopped by SIGTERM."
    return 1, repr(error)
