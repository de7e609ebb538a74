"""A past log as requests and feedback."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby, islice, repeat
from typing import Any

import polars as pl

from secateur.simulation.client import Client
from secateur_core.console import progress
from secateur_core.errors import InputError, SecateurError
from secateur_core.features.schema import Column
from secateur_core.files import scratch_folder
from secateur_core.logs.log import read_log
from secateur_core.logs.splits import GROUP, LABEL, POSITION, TIME, UNIT
from secateur_core.settings import Settings

_MOST_ROWS = 100
_SENT_AS = ("quantity", "vector")


@dataclass(frozen=True)
class Visit:
    """Rows that one unit was shown at one time."""

    time: float | None
    unit: str | None
    rows: list[dict[str, Any]]
    shown: list[int]
    clicked: list[int]

    def request(self) -> dict[str, Any]:
        return {"unit": self.unit, "rows": self.rows}

    def feedback(self, request_id: str) -> dict[str, Any]:
        return {"request_id": request_id, "shown": self.shown, "clicked": self.clicked}


def visits(rows: pl.DataFrame, columns: Sequence[Column]) -> Iterator[Visit]:
    """In the order of the rows. One without a request, or a unit and a time, is a visit of its own."""
    features = pl.DataFrame([rows[column.name] for column in columns]).iter_rows(named=True)
    groups, positions = (rows.get_column(name, default=repeat(None)) for name in (GROUP, POSITION))
    about = zip(rows[TIME], rows[UNIT], groups, positions, rows[LABEL], features, strict=False)
    for (time, unit, request), together in groupby(about, key=lambda row: row[:3]):
        while part := list(
            islice(together, _MOST_ROWS if request or not (time is None or unit is None) else 1)
        ):
            clicked = [index for index, row in enumerate(part) if row[4]]
            shown = sorted(range(len(part)), key=lambda index: part[index][3] or 0)
            yield Visit(time, unit, [row[5] for row in part], shown, clicked)


def refuse_weights(settings: Settings) -> None:
    if settings.data.weight or (settings.data.negative_rate or 1) < 1:
        raise InputError(
            "Feedback carries no sample weight, so a weighted or sampled log cannot be sent. Unset "
            "data.weight and data.negative_rate."
        )


def replay(data: str, url: str, settings: Settings, limit: int | None = None) -> dict[str, Any]:
    """Send a log, oldest row first, as fast as the service answers. The first refusal ends it."""
    refuse_weights(settings)
    counts, versions = Counter[str](), Counter[str]()
    with closing(Client(url, settings)) as client, scratch_folder() as workdir:
        # Times and lists go as the file spells them, since only the model knows their patterns.
        columns = [
            Column(
                column["name"],
                column["kind"] if column["kind"] in _SENT_AS else "id",
                width=column.get("width", 1),
            )
            for column in client.call(f"/v1/models/{settings.name}")["columns"]
        ]
        if not columns:
            raise InputError(f"Model {settings.name!r} at {url} takes tensors, and no log.")
        rows = read_log(data, settings.data, workdir, columns=columns).rows.sort(TIME, maintain_order=True)
        frame = (rows if limit is None else rows.head(limit)).collect()
        with progress("Replaying", frame.height) as advance:
            for visit in visits(frame, columns):
                try:
                    answer = client.call("/v1/predict", visit.request() | {"model": settings.name})
                    client.call("/v1/feedback", visit.feedback(answer["request_id"]))
                except SecateurError as error:
                    raise SecateurError(f"Stopped after {counts['rows']:,} rows. {error}") from None
                counts.update(requests=1, rows=len(visit.rows), clicks=len(visit.clicked))
                versions[answer["version"]] += len(visit.rows)
                advance(len(visit.rows))
    return {name: counts[name] for name in ("requests", "rows", "clicks")} | {"versions": dict(versions)}
