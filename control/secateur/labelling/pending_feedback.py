"""Feedback that waits for its request to mature, and the ids of requests that already have."""

from collections import deque
from dataclasses import dataclass

import polars as pl

REMEMBERED_WINDOWS = 3
"""For how many attribution windows a request's id is known, to tell a repeat or a late click."""

_KEY = pl.col("request_id").hash().alias("key")
_NO_FEEDBACK = pl.DataFrame(schema={"key": pl.UInt64, "time": pl.Float64, "entries": pl.List(pl.UInt32)})
_NO_REQUESTS = pl.DataFrame(schema={"key": pl.UInt64, "asked": pl.Float64})


@dataclass(frozen=True)
class Joined:
    requests: pl.DataFrame
    """The answered requests, without repeats."""
    picks: pl.DataFrame
    """A row for each impression: `request_id`, `row`, and whether it was listed `shown` and `clicked`."""
    ignored: dict[str, int]
    """Listed rows that changed nothing, by the reason."""


class PendingFeedback:
    """Holds a window of feedback in a few bytes a row. It can be filled again from the store at any time."""

    def __init__(self, window: float) -> None:
        self.window = window
        self.skew = min(window, 60.0)
        """How long before its request a feedback may be stamped, by a replica whose clock is behind."""
        self._feedback: deque[tuple[float, pl.DataFrame]] = deque()
        self._labelled: deque[tuple[float, pl.DataFrame]] = deque()

    def add_feedback(self, feedback: pl.DataFrame) -> None:
        if not feedback.is_empty():
            entry = (2 * pl.col("row").clip(0, 2**30) + pl.col("clicked")).cast(pl.UInt32)
            packed = feedback.group_by(_KEY, "time").agg(entries=entry)
            self._feedback.append((packed.select(pl.max("time")).item(), packed))

    def remember(self, request_ids: pl.Series, times: pl.Series) -> None:
        if len(times):
            known = (
                pl.DataFrame({"request_id": request_ids, "asked": times}).select(_KEY, "asked").unique("key")
            )
            self._labelled.append((known.select(pl.max("asked")).item(), known))

    def join(self, requests: pl.DataFrame, start: float, end: float) -> Joined:
        """Label the requests from `start` to `end`, and let go of feedback that no later request can use."""
        feedback = pl.concat([_NO_FEEDBACK, *(frame for _, frame in self._feedback)], rechunk=False)
        leaving = feedback.filter(
            pl.col("time").is_between(start - self.skew, end - self.skew, closed="left")
        )
        answered = requests.filter(pl.col("rows") > 0).with_columns(_KEY).sort("time", maintain_order=True)
        earlier = pl.concat([_NO_REQUESTS, *(frame for _, frame in self._labelled)], rechunk=False).filter(
            pl.col("key").is_in(pl.concat([answered["key"], leaving["key"]]).implode()),
            pl.col("asked") >= start - REMEMBERED_WINDOWS * self.window,
        )
        fresh = answered.filter(pl.col("key").is_first_distinct()).join(earlier, on="key", how="anti")
        heads = fresh.select("key", "request_id", "rows", asked="time")
        matched = (
            feedback.filter(pl.col("key").is_in(heads["key"].implode()))
            .join(heads, on="key")
            .filter((pl.col("time") - pl.col("asked")).is_between(-self.skew, self.window))
        )
        listed = matched.explode("entries", empty_as_null=False).with_columns(
            row=pl.col("entries") // 2, clicked=pl.col("entries") % 2 == 1
        )
        valid = listed.filter(pl.col("row") < pl.col("rows"))
        picks = valid.group_by("key", "row").agg(
            pl.first("request_id"), pl.col("clicked").any(), shown=~pl.col("clicked").all()
        )
        owners = pl.concat([earlier, matched.select("key", "asked")]).unique("key")
        ignored = self._unused(leaving.join(owners, on="key", how="left"))
        ignored["unknown"] += listed.height - valid.height
        ignored["repeated"] = valid.height - int(picks["clicked"].sum()) - int(picks["shown"].sum())
        self.remember(matched["request_id"], matched["asked"])
        self._forget(end)
        return Joined(fresh.drop("key").sort("time"), picks.sort("key", "row").drop("key"), ignored)

    def _unused(self, leaving: pl.DataFrame) -> dict[str, int]:
        delay, entries = pl.col("time") - pl.col("asked"), pl.col("entries").list.len()
        return leaving.select(
            late=entries.filter(delay > self.window).sum(),
            unknown=entries.filter(delay.is_null() | (delay < -self.skew)).sum(),
        ).row(0, named=True)

    def _forget(self, labelled_until: float) -> None:
        for frames, kept_for in (
            (self._feedback, self.skew),
            (self._labelled, REMEMBERED_WINDOWS * self.window),
        ):
            while frames and frames[0][0] < labelled_until - kept_for:
                frames.popleft()
