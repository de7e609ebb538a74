"""Settings for reading a click log."""

from secateur_core.schema import ColumnKind
from secateur_core.settings.section import Section


class DataSettings(Section):
    label: str | None = None
    time: str | None = None
    unit: str | None = None
    weight: str | None = None
    drop: tuple[str, ...] = ()
    columns: dict[str, ColumnKind] = {}  # noqa: RUF012
