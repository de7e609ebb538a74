"""Settings for reading a click log, and for how long stored data is kept."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from secateur_core.features.schema import ColumnKind
from secateur_core.settings.section import Section


class DataSettings(Section):
    label: str | None = None
    time: str | None = None
    unit: str | None = None
    weight: str | None = None
    drop: tuple[str, ...] = ()
    columns: dict[str, ColumnKind] = {}  # noqa: RUF012
    """Kinds that replace the inferred ones. A column named here is never dropped or refused."""
    split: Literal["auto", "random"] = "auto"
    """`auto` holds out the newest rows where there is a time column."""
    time_format: str | None = None
    """The strptime pattern of times that are ambiguous or unusual."""
    list_separator: Annotated[str, Field(min_length=1, max_length=1)] = "|"
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a file in which 1,234 could be read either way."""
    keep_versions: PositiveInt = 10
    keep_version_days: PositiveFloat = 90
