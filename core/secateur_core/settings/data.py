"""Settings for reading a click log, and for how long stored data is kept."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from secateur_core.features.schema import ColumnKind, End
from secateur_core.home.manifest import Roles
from secateur_core.settings.section import Section, Share


class DataSettings(Section):
    label: str | None = None
    time: str | None = None
    unit: str | None = None
    weight: str | None = None
    position: str | None = None
    group: str | None = None
    negative_rate: Annotated[Share, Field(gt=0)] | None = None
    """The share of its non-clicks that the log kept."""
    drop: tuple[str, ...] = ()
    columns: dict[str, ColumnKind] = {}  # noqa: RUF012
    """Kinds that replace the inferred ones. A column named here is never dropped or refused."""
    split: Literal["auto", "random"] = "auto"
    """`auto` holds out the newest rows where there is a time column."""
    time_format: str | None = None
    """The strptime pattern of times that are ambiguous or unusual."""
    list_separator: Annotated[str, Field(min_length=1, max_length=1)] = "|"
    list_newest: End = "last"
    """The end of a list that is kept if it is too long."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a file in which 1,234 could be read either way."""
    keep_versions: PositiveInt = 10
    keep_version_days: PositiveFloat = 90

    def like(self, first: Roles) -> "DataSettings":
        """For a later log of a model, whose columns have the roles of its first by default."""
        return self.model_copy(
            update={role: getattr(self, role) or name for role, name in first.columns.items()}
        )
