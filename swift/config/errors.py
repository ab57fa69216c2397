"""Errors that the command line prints without a traceback, each with its exit code."""


class SwiftError(Exception):
    """A failure whose message says what happened, where, and how to mend it."""

    exit_code = 1


class UsageError(SwiftError, ValueError):
    """Bad flags, data or placement."""

    exit_code = 2
