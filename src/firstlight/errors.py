"""Errors that a user can act on. Each carries the command line's exit status."""


class FirstlightError(Exception):
    """The work failed."""

    exit_status = 1


class InputError(FirstlightError):
    """Bad usage, settings or data. The message gives the rule, the value and the fix."""

    exit_status = 2


class Stopped(FirstlightError):
    """A data check or the gate stopped the run."""

    exit_status = 3
