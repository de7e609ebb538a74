"""Tells a broken feed from a bad day.

A click rate can double or halve for a day, and a redesign changes it for good. So a feed counts as broken
only if it is nearly silent, if its reports of what was shown disagree with those of what was clicked, or if
many requests begin to hold values that make no sense to the model.
"""

import math
from collections.abc import Sequence

import msgspec

from secateur.labelling.exclusions import Exclusion
from secateur_core.home.refreshes import Span

FEEDS = ("click", "shown", "values", "journal")

# Log likelihood ratios of a broken feed against a bad day. A dead feed shows after 50 missing events.
_BROKEN, _SOUND, _MENDED = 15.0, -3.0, -8.0
_BAD_DAY, _SILENT = 0.4, 0.1
"""Shares of the expected count."""
_FEW_ODD, _MANY_ODD = 0.03, 0.18
_LEARNT_FROM_CLICKS, _KEPT_CLICKS = 30, 300
# A model trained on a log with thinned negatives predicts too many clicks, but hardly forty times.
_MOST_OVERPREDICTION = 8
_LEEWAY = 4
"""For counts that a change to the page, or a very good day, can cut by much."""


class Counts(msgspec.Struct, frozen=True):
    """Of requests, apart from `impressions`, `clicks` and `predicted`, which count their rows."""

    requests: float = 0.0
    shown: float = 0.0
    clicked: float = 0.0
    clicks: float = 0.0
    predicted: float = 0.0
    impressions: float = 0.0
    unclicked: float = 0.0
    """Reported as shown, and never clicked."""
    predicted_unclicked: float = 0.0
    odd: float = 0.0
    """With a value far outside the model's training rows."""

    def plus(self, other: "Counts", keep: float = 1.0) -> "Counts":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Counts(*(keep * mine + theirs for mine, theirs in pairs))


class Outage(msgspec.Struct):
    feed: str
    start: float
    end: float | None = None
    column: str | None = None
    """For `values`, the one that looks wrong."""

    @property
    def span(self) -> Span:
        return self.start, math.inf if self.end is None else self.end


class FeedWatch(msgspec.Struct):
    """Repeated sequential tests, each of which ends in a verdict on the requests since the last one."""

    usual: Counts = Counts()
    unusual: Counts = Counts()
    """Of the ongoing outage, in case an operator accepts it."""
    unjudged: Counts = Counts()
    unjudged_since: float | None = None
    outages: list[Outage] = []

    def observe(
        self, counts: Counts, span: Span, window: float, half_life: float, odd_column: str | None = None
    ) -> None:
        """Take in the matured requests of a span."""
        if not (self.usual.requests or counts.shown or counts.clicked):
            return  # No client has begun to send feedback.
        since, end = span[0] if self.unjudged_since is None else self.unjudged_since, span[1]
        self.unjudged, self.unjudged_since = self.unjudged.plus(counts), since
        evidence, ongoing = _evidence(self.unjudged, self.usual), self.ongoing()
        # Clicks trail their impressions, so labels are short of some for a window on either side.
        if broken := next((feed for feed, ratio in evidence.items() if ratio > _BROKEN), None):
            self.unusual = self.unusual.plus(self.unjudged, keep=bool(ongoing))
            if not ongoing:
                self.outages.append(
                    Outage(broken, since - window, column=odd_column if broken == "values" else None)
                )
        elif evidence["click"] > _SOUND or max(evidence.values()) > 1:
            return
        elif ongoing:
            if evidence[ongoing.feed] > _MENDED:
                return
            ongoing.end = end + window
        else:
            keep = 0.5 ** ((end - since) / half_life) if self.usual.clicks > _KEPT_CLICKS else 1.0
            self.usual = self.usual.plus(self.unjudged, keep)
        self.unjudged, self.unjudged_since = Counts(), None

    def accept(self, exclusions: Sequence[Exclusion]) -> None:
        """An operator who brings back the start of an ongoing outage accepts its rates as usual."""
        ongoing = self.ongoing()
        if ongoing and any(entry.undo and entry.start <= ongoing.start < entry.end for entry in exclusions):
            self.outages.remove(ongoing)
            self.usual, self.unjudged, self.unjudged_since = self.unusual, Counts(), None

    def ongoing(self) -> Outage | None:
        return next((outage for outage in self.outages if outage.end is None), None)

    def broken_at(self, time: float) -> Outage | None:
        return next((outage for outage in self.outages if outage.span[0] <= time < outage.span[1]), None)


def _evidence(seen: Counts, usual: Counts) -> dict[str, float]:
    """For each feed, how much better its breaking explains the counts than a bad day does."""
    reported = seen.unclicked + seen.clicked
    usually_odd = 2 * usual.odd / (usual.unclicked + usual.clicked or 1)
    values = _ratio(seen.odd, reported, usually_odd + _FEW_ODD, usually_odd + _MANY_ODD)
    if usual.clicks < _LEARNT_FROM_CLICKS:
        shown = max(
            _silence(seen.shown, seen.clicked), _silence(seen.unclicked, seen.predicted_unclicked / _LEEWAY)
        )
        click = _silence(seen.clicks, seen.predicted / _MOST_OVERPREDICTION)
        return {"shown": shown, "click": click, "values": values}

    # By requests, a redesign from four tiles to one is a fall. By predictions, a new calibration is.
    clicks = (
        seen.predicted * usual.clicks / (usual.predicted or math.inf),
        reported * usual.clicks / max(usual.shown, usual.clicked),
    )
    reports = seen.requests * usual.shown / usual.requests
    unclicked = max(reports - seen.clicked, 0)
    # Reports go missing only where nothing was clicked, so the click rate rises though clicks do not.
    only_after_clicks = min(
        _ratio(seen.unclicked, unclicked, 0.85, 0.45),
        _ratio(seen.clicks, max(clicks), 1.0, 1.3),
        _ratio(seen.clicked, seen.requests * usual.clicked / usual.requests, 0.5, 0.9),
    )
    passed_over = seen.impressions * max(usual.impressions - usual.clicks, 0) / (usual.impressions or 1)
    shown = max(
        _silence(seen.shown, reports / _LEEWAY),
        _silence(seen.unclicked, min(unclicked, seen.predicted_unclicked)),
        _silence(seen.impressions - seen.clicks, passed_over / _LEEWAY),
        only_after_clicks,
    )
    return {"shown": shown, "click": _silence(seen.clicks, min(clicks)), "values": values}


def _silence(count: float, expected: float) -> float:
    return _ratio(count, expected, _BAD_DAY, _SILENT)


def _ratio(count: float, expected: float, sound: float, broken: float) -> float:
    """Of two Poisson means, each a multiple of `expected`."""
    return count * math.log(broken / sound) + expected * (sound - broken)
