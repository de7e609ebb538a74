"""The limits that are not settings, and the error that carries a status."""

from secateur_core.errors import SecateurError

MAX_VALUE_LENGTH = 16_384
"""Characters in a value, and ids in a list."""
MAX_NAME_LENGTH = 256
"""Characters in a unit, a request id or a model's name."""
MAX_DIMENSIONS = 8
UPLOAD_SECONDS = 30
BODIES_IN_FLIGHT = 8
"""The bodies that a worker holds may add up to this many of the largest size."""


class Refusal(SecateurError):
    """A request that is not answered. An `InputError` is one too, with the status 422."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
