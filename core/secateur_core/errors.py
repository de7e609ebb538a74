"""Errors whose message is written for the user, and shown without a traceback."""


class SecateurError(Exception):
    """The work failed. Commands exit with status 1."""


class InputError(SecateurError, ValueError):
    """The user's data, options or request cannot be used. Commands exit with status 2."""


class StoreError(SecateurError):
    """The home cannot be read or written, or a file in it is damaged."""


class DamagedFile(StoreError):
    """The store answered, and what it holds cannot be read."""
