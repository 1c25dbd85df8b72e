"""The errors that end a command. Each message names the cause and the way out."""


class CannotRunError(Exception):
    """A setting, file, resource or permission is wrong. The exit code is 2."""


class TooManyBadRecordsError(CannotRunError):
    """The files are probably the wrong ones."""


class RunFailedError(Exception):
    """Work that began could not be finished. The exit code is 1."""


class AbandonedError(Exception):
    """The run is ending, and has no time left for this call. It releases whatever the call was for."""
