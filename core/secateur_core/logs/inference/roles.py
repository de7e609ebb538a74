"""Columns that say something about a row without being told to: its time, its position, its request."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from secateur_core.features.conform import conform_series
from secateur_core.features.schema import Column
from secateur_core.logs.inference.times import is_rising
from secateur_core.logs.names import folded, names_units, words
from secateur_core.settings.loop import DAY, HOUR

_PAST_WORDS = {"release", "released", "birth", "birthday", "dob", "signup", "registration", "registered"}
_PAST_WORDS |= {"publish", "published", "launch", "launched", "joined"}
_POSITION_WORDS = {"position", "pos", "slot", "rank"}
_ABOUT_POSITIONS = {"ad", "item", "display", "displayed", "impression", "shown", "list", "result", "results"}
_ABOUT_POSITIONS |= {"serp", "feed", "search", "index", "idx", "in", "on", "page", "number", "no", "num"}
_REQUESTS = (
    "request",
    "req",
    "search",
    "srch",
    "pv",
    "pageview",
    "impression",
    "auction",
    "display",
    "slate",
)
_REQUEST_NAMES = {stem + end for stem in _REQUESTS for end in ("id", "uuid")} | {"qid", "sessionid"}
_LONGEST_PAGE, _MOST_ZONES = 1000, 50


def event_time(sample: pl.DataFrame, columns: Sequence[Column]) -> Column | None:
    """Of several time columns, the one that says when a row was shown: in order, and later than a sign-up."""
    times = {
        column: conform_series(sample[column.name], column) for column in columns if column.kind == "time"
    }
    candidates = {}
    for column, cells in times.items():
        seconds = cells.drop_nulls().to_numpy()
        coarser = any(is_period_of(cells, other) for other in times.values())
        if len(seconds) >= 0.99 * sample.height and not (coarser or words(column.name) & _PAST_WORDS):
            candidates[column] = is_rising(seconds), np.median(seconds)
    return max(candidates, key=candidates.__getitem__, default=None)


def dates_back(seconds: pl.Series, shown: pl.Series | None) -> bool:
    """Whether a further time is an earlier event's, and not the impression's own in another zone."""
    if words(seconds.name) & _PAST_WORDS or shown is None:
        return bool(words(seconds.name) & _PAST_WORDS)
    apart = (shown - seconds).drop_nulls()
    return apart.n_unique() > _MOST_ZONES or not apart.is_between(-DAY, DAY).all()


def is_period_of(coarse: pl.Series, fine: pl.Series) -> bool:
    """Whether one time only names the day or the hour of another, in any zone, as a partition does."""
    apart = (fine - coarse).drop_nulls().to_numpy()
    fewer = coarse.n_unique() < fine.n_unique() and 5 * coarse.n_unique() < len(coarse)
    if not (fewer and len(apart)) or words(coarse.name) & _PAST_WORDS:
        return False
    return bool(np.mean((apart > -DAY) & (apart < 2 * DAY)) > 0.99)


def is_position(series: pl.Series) -> bool:
    """Named as one, and counting from 0 or 1 to the length of a page."""
    name = words(series.name)
    named = name & _POSITION_WORDS and name <= _POSITION_WORDS | _ABOUT_POSITIONS and name != {"page", "rank"}
    if not named or series.dtype.is_nested():
        return False
    cells = conform_series(series, Column(series.name, "id")).replace("", None).drop_nulls()
    places = cells.str.strip_chars().cast(pl.Int64, strict=False).fill_null(-1)
    return places.n_unique() > 1 and places.min() in (0, 1) and (places <= _LONGEST_PAGE).all()


def names_requests(ids: pl.Series, times: pl.Series | None) -> bool:
    """Named so, or else each value's rows share one moment. No later row will have any of these ids."""
    if folded(ids.name).replace("-", "") in _REQUEST_NAMES:
        return True
    if times is None:
        return False
    spans = pl.DataFrame({"id": ids, "time": times}).group_by("id").agg(pl.len(), pl.n_unique("time"))
    several = spans.filter(pl.col("len") > 1)
    at_once = (several["time"] == 1).sum()
    return several.height >= 100 and at_once >= 0.99 * several.height and times.n_unique() > spans.height / 2


def comes_back(ids: pl.Series, times: pl.Series | None) -> bool:
    """Whether a group's ids are seen again later, as a user or a query is, and so are worth learning."""
    if names_units(ids.name) or times is None:
        return names_units(ids.name)
    rows = pl.DataFrame({"id": ids, "time": times}).filter(ids.is_duplicated())
    spans = rows.group_by("id").agg(pl.max("time") - pl.min("time"))["time"]
    return (spans > HOUR).sum() > 0.05 * len(spans)
