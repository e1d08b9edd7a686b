"""The exceptions. Each message names the cause."""


class Error(Exception):
    """The base of the others. As itself: a device, a scheduler or the system failed."""


class ConfigError(Error, ValueError):
    """The config has a mistake, or asks for what cannot be had."""


class InvalidInputError(Error, ValueError):
    """A request's inputs or options are wrong."""


class NotLoadedError(Error, LookupError):
    """The host has no model of that name, or no longer has."""


class QueueFullError(Error):
    """The model's queue refused the request, or dropped it for another."""


class LateError(Error, TimeoutError):
    """The deadline passed while the request waited, under `when_late: Fail`."""


class OutOfMemoryError(Error, MemoryError):
    """The memory budget, or a device, refused an allocation."""


class ForkedError(Error):
    """The host belongs to the process that this one was forked from."""
