"""Settings for the service and its journal."""

from typing import Annotated

from pydantic import ByteSize, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from secateur_core.settings.section import Section, Share

Size = Annotated[ByteSize, Field(gt=0)]
"""Bytes, written as `1048576` or `1MiB`."""


class ServeSettings(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] = 3000
    workers: PositiveInt | None = None
    """Unset, there is one for each CPU that the container may use, up to 8."""
    reload_seconds: PositiveFloat = 1.0
    drain_seconds: NonNegativeFloat = 0.0
    """How long a worker goes on answering after SIGTERM, with /readyz failing."""

    max_body: Size = ByteSize(32 * 2**20)
    max_rows: PositiveInt = 10_000
    max_in_flight: PositiveInt = 1024

    journal_sample: Annotated[Share, Field(gt=0)] = 1.0
    """The most that is journaled. Less is, while the journal would otherwise outgrow its size."""
    journal_columns: tuple[str, ...] = ()
    """Keys of a row that are journaled although no model reads them."""
    journal_seal_seconds: PositiveFloat = 10.0
    journal_days: PositiveFloat = 14.0
    journal_max_size: Size = ByteSize(20 * 2**30)
