"""Which feedback belongs to which request: retries, reused ids, late clicks, and records that are missing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from secateur.labelling.books import SKEW_TOLERANCE, Gap, count_into
from secateur_core.journal.reader import listed_rows
from secateur_core.logs.splits import LAST_POSITION

_REMEMBERED_WINDOWS = 3

KEY = pl.col("request_id").hash().alias("key")
SEEN = pl.Schema({"key": pl.UInt64, "fingerprint": pl.Int64, "closes": pl.Float64, "matched": pl.Boolean})
"""An id that has been labelled: when its window closed, and whether it had feedback."""
_REUSED = -1
"""The fingerprint of an id that different requests have had."""
_UPCOMING = pl.Schema({"key": pl.UInt64, "fingerprint": pl.Int64, "asked": pl.Float64})
_FEEDBACK = pl.Schema(
    {"key": pl.UInt64, "time": pl.Float64, "segment": pl.UInt32, "shown": pl.UInt32, "entries": pl.Binary}
)


@dataclass(frozen=True)
class Joined:
    requests: pl.DataFrame
    """Those that can be labelled, oldest first, with their `impressions`, `shown` rows and `clicks`."""
    picks: pl.DataFrame
    """A row for each impression: `request`, a position in those, `row`, `clicked` and `position`."""
    seen: pl.DataFrame
    accounted: dict[str, int]
    """Impressions, by what became of them."""
    ignored: dict[str, int]
    """Listed rows that changed no label, by the reason."""
    asked: int
    reused: int
    """How many requests there were, and how many of them shared their id with another."""


def memory_of(window: float) -> float:
    """For how long a request's id is known, to tell a retry, a reuse or a late click."""
    return _REMEMBERED_WINDOWS * window + SKEW_TOLERANCE


def _among(keys: pl.Series) -> pl.Expr:
    return pl.col("key").is_in(keys.implode())


class FeedbackJoin:
    """Holds a window of feedback in a few bytes a row. It can be filled again from the store at any time."""

    def __init__(self, window: float) -> None:
        self.window = window
        self._memory = memory_of(window) - window
        """Counted from when a window closes."""
        self._feedback, self._upcoming, self._seen = (
            each.to_frame() for each in (_FEEDBACK, _UPCOMING, SEEN)
        )

    def remember(self, seen: pl.DataFrame) -> None:
        self._seen = pl.concat([self._seen, seen], rechunk=False)

    def expect(self, requests: pl.DataFrame) -> None:
        """Requests that are still to be labelled."""
        heads = requests.filter(pl.col("rows") > 0).select(KEY, "fingerprint", asked="time")
        self._upcoming = pl.concat([self._upcoming, heads], rechunk=False)

    def add(self, feedback: pl.DataFrame, settled_until: float | None = None) -> None:
        """With `settled_until`, only that which earlier batches would have left waiting."""
        feedback = feedback.with_columns(KEY).select(_FEEDBACK.names())
        if settled_until is not None:
            closes = self._earlier(feedback["key"]).select("key", "closes")
            feedback = feedback.join(closes, on="key", how="left", maintain_order="left")
            feedback = feedback.filter((pl.col("time") > pl.col("closes")).fill_null(True)).drop("closes")
            feedback = feedback.filter(~self._is_leaving(feedback, settled_until))
        self._feedback = pl.concat([self._feedback, feedback], rechunk=False)

    def waiting(self) -> dict[int, int]:
        """The rows listed as shown, for each segment that still has feedback here."""
        return dict(self._feedback.group_by("segment").agg(pl.col("shown").cast(pl.Int64).sum()).iter_rows())

    def _earlier(self, keys: pl.Series) -> pl.DataFrame:
        return self._seen.filter(_among(keys)).group_by("key").agg(pl.max("closes"), pl.any("matched"))

    def _is_leaving(self, feedback: pl.DataFrame, settled_until: float) -> pl.Series:
        """A replica whose clock is behind stamps feedback before its request."""
        old = feedback["time"] < settled_until
        if not old.any():
            return old
        asked = (
            self._upcoming.filter(_among(feedback["key"].filter(old))).group_by("key").agg(pl.min("asked"))
        )
        awaited = feedback.select("key", "time").join(asked, on="key", how="left", maintain_order="left")
        return old & (awaited["asked"] > awaited["time"] + SKEW_TOLERANCE).fill_null(True)

    def join(
        self,
        requests: pl.DataFrame,
        end: float,
        settled_until: float,
        allowance: float,
        gaps: Sequence[Gap],
        versions: Collection[str],
    ) -> Joined:
        """Label the requests up to `end`, and let go of feedback that no later request can use.

        `allowance` is added to the window for clocks that differ. `versions` are those that the model has.
        """
        window = self.window + allowance
        answered = requests.filter(pl.col("rows") > 0).with_columns(KEY).sort("time", maintain_order=True)
        self._upcoming = self._upcoming.filter(pl.col("asked") >= end)
        heads, reused = self._first_of_each_id(answered, window)
        matched, owners = self._consume(heads)
        heads = heads.with_columns(
            matched=np.bincount(owners, minlength=heads.height) > 0,
            first_feedback=_least(matched["time"].to_numpy(), owners, heads.height),
        )
        fate = pl.coalesce(
            pl.when(fingerprint=_REUSED).then(pl.lit("reused_id")),
            pl.when(probability=0).then(pl.lit("sampled_out")),
            *(pl.when(_in_doubt(gap, window)).then(pl.lit(gap.reason)) for gap in gaps),
            pl.when(~pl.all_horizontal(pl.col("assigned", "version").is_in(list(versions)))).then(
                pl.lit("deleted")
            ),
            pl.lit("labelled"),
        )
        kept, picks, accounted, ignored = _label(heads.with_columns(fate=fate), matched, owners)
        self.remember(seen := heads.select(SEEN.names()))
        self._settle(settled_until, gaps, window, accounted, ignored)
        self._seen = self._seen.filter(pl.col("closes") >= end - self._memory)
        return Joined(kept, picks, seen, accounted, ignored, answered.height, reused)

    def _first_of_each_id(self, answered: pl.DataFrame, window: float) -> tuple[pl.DataFrame, int]:
        """Without retries, and with when each window `closes`. Also counts those with a reused id."""
        keys, oldest = answered["key"], answered.select(pl.min("time")).item() or 0.0
        earlier = self._seen.filter(_among(keys), pl.col("closes") >= oldest - self._memory)
        later = self._upcoming.filter(_among(keys))
        answered = answered.with_columns(closes=pl.col("time") + window)
        if earlier.is_empty() and later.is_empty() and keys.n_unique() == len(keys):
            return answered, 0
        prints = pl.concat(
            frame.select("key", "fingerprint") for frame in (earlier, answered, later)
        ).drop_nulls()
        differing = prints.group_by("key").agg(reused=pl.n_unique("fingerprint") > 1).filter("reused")["key"]
        reused = _among(differing)
        heads = answered.with_columns(
            fingerprint=pl.when(reused).then(_REUSED).otherwise("fingerprint"),
            closes=pl.when(reused).then(pl.max("closes").over("key")).otherwise("closes"),
        ).filter(pl.col("key").is_first_distinct(), reused | ~_among(earlier.filter("matched")["key"]))
        return heads, answered.select(reused.sum()).item()

    def _consume(self, heads: pl.DataFrame) -> tuple[pl.DataFrame, np.ndarray]:
        """Take out the feedback within the requests' windows, with the position of each one's request."""
        windows = heads.select("key", "closes", opens=pl.col("time") - SKEW_TOLERANCE).with_row_index("owner")
        matched = (
            self._feedback.with_row_index()
            .filter(_among(heads["key"]))
            .join(windows, on="key", maintain_order="left")
            .filter(pl.col("time").is_between("opens", "closes"))
        )
        stays = np.ones(self._feedback.height, bool)
        stays[matched["index"].to_numpy()] = False
        self._feedback = self._feedback.filter(stays)
        return matched, matched["owner"].to_numpy().astype(np.int64)

    def _settle(
        self,
        until: float,
        gaps: Sequence[Gap],
        window: float,
        accounted: dict[str, int],
        ignored: dict[str, int],
    ) -> None:
        """Account for the feedback that found no request."""
        if not (is_leaving := self._is_leaving(self._feedback, until)).any():
            return
        leaving, self._feedback = self._feedback.filter(is_leaving), self._feedback.filter(~is_leaving)
        late, time = pl.col("time") > pl.col("closes"), pl.col("time")
        reason = pl.coalesce(
            pl.when(late).then(pl.lit("late")),
            *(
                pl.when(time.is_between(gap.start - window, gap.end + window)).then(pl.lit(gap.reason))
                for gap in gaps
            ),
            pl.lit("unknown"),
        )
        counts = (
            leaving.join(self._earlier(leaving["key"]), on="key", how="left")
            .group_by(reason=reason)
            .agg(
                pl.col("shown").cast(pl.Int64).sum(), (pl.col("entries").bin.size() // 4).cast(pl.Int64).sum()
            )
        )
        for name, shown, entries in counts.iter_rows():
            count_into(accounted, {name: shown})
            count_into(ignored, {"late" if name == "late" else "unknown": entries})


def _least(values: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    least = np.full(count, np.inf)
    np.minimum.at(least, owners, values)
    return least


def _in_doubt(gap: Gap, window: float) -> pl.Expr:
    """A click may be among what is missing. So may another request with an id that the client chose."""
    skew = min(window, SKEW_TOLERANCE)
    time, start, end = pl.col("time"), gap.start - window - skew, gap.end + skew
    may_have_a_twin = (pl.col("fingerprint") != 0) & (
        pl.min_horizontal(time, "first_feedback") <= end + window
    )
    return (time >= start) & ((time <= end) | may_have_a_twin)


def _label(
    heads: pl.DataFrame, feedback: pl.DataFrame, owners: np.ndarray
) -> tuple[pl.DataFrame, pl.DataFrame, dict[str, int], dict[str, int]]:
    """The requests whose `fate` is to be labelled, their picks, and the two counts of `Joined`."""
    order = np.argsort(feedback["time"].to_numpy(), kind="stable")
    (which, entries), owners = listed_rows(feedback.select("entries")[order]), owners[order]
    owner, is_click = owners[which], (entries & 1).astype(bool)
    # Feedback under a reused id can be anybody's, so neither its rows nor its repeats can be told.
    clear = (heads["fingerprint"] != _REUSED).to_numpy()[owner]
    valid = clear & (entries >> 1 < heads["rows"].to_numpy()[owner])
    listed = np.sort(owner[valid] << 32 | entries[valid])
    distinct = listed[np.diff(listed, prepend=-1) != 0]
    # A row's click sorts right after its being shown.
    impressions = distinct[np.diff(distinct >> 1, append=-1) != 0]
    request, clicked = impressions >> 32, (impressions & 1).astype(bool)
    counts = {"impressions": request, "shown": distinct[distinct & 1 == 0] >> 32, "clicks": request[clicked]}
    heads = heads.with_columns(
        **{name: np.bincount(each, minlength=heads.height) for name, each in counts.items()}
    )
    # A click alone makes an impression, unless its being shown may be counted among what is missing.
    counted = pl.when(fate="labelled").then("impressions").otherwise("shown")
    accounted = dict(heads.group_by("fate").agg(counted.sum()).iter_rows())
    count_into(
        accounted,
        {
            "only_clicked": heads.select((counted - pl.col("shown")).sum()).item(),
            "reused_id": np.count_nonzero(~clear & ~is_click),
            "unknown": np.count_nonzero(clear & ~valid & ~is_click),
            "repeated": np.count_nonzero(valid & ~is_click) - len(counts["shown"]),
        },
    )
    ignored = {"unknown": int(np.count_nonzero(clear & ~valid)), "repeated": len(listed) - len(distinct)}
    labelled = (heads["fate"] == "labelled").to_numpy()
    picks = pl.DataFrame(
        {
            "request": (np.cumsum(labelled) - 1)[request],
            "row": (impressions & 2**32 - 1) >> 1,
            "clicked": clicked,
            "position": _positions(impressions >> 1, (owner << 32 | entries)[valid & ~is_click] >> 1),
        }
    )
    return heads.filter(labelled), picks.filter(labelled[request]), accounted, ignored


def _positions(impressions: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """How many rows of its request were listed as shown before each impression, or −1 if it never was.

    Both hold a request in their high bits and a row in the low 31. `impressions` are sorted and distinct.
    """
    distinct, firsts = np.unique(shown, return_index=True)
    order = np.argsort(distinct >> 31 << 31 | firsts)
    requests, positions = distinct >> 31, np.full(len(impressions), -1, np.int16)
    ranks = np.arange(len(distinct)) - np.searchsorted(requests, requests)
    positions[np.searchsorted(impressions, distinct[order])] = ranks.clip(0, LAST_POSITION)
    return positions
