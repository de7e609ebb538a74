"""Notices a broken feedback feed: an abrupt change in how often requests are reported shown, or clicked."""

import math
from collections.abc import Sequence

import msgspec

from secateur.labelling.exclusions import Exclusion, Span

# Log likelihood ratios of a changed rate against the usual one. A dead feed shows after 27 missing events.
_BROKEN, _SOUND = 20.0, -3.0
_FALL, _RISE = 0.25, 4.0
_LEARNT_FROM_CLICKS, _KEPT_CLICKS = 30, 300
# A model trained on a log with thinned negatives predicts too many clicks, but hardly this many times.
_MOST_OVERPREDICTION = 20


class Counts(msgspec.Struct, frozen=True):
    """Of requests, apart from `clicks` and `predicted`, which are sums over their impressions."""

    requests: float = 0.0
    shown: float = 0.0
    clicked: float = 0.0
    clicks: float = 0.0
    predicted: float = 0.0

    def plus(self, other: "Counts", keep: float = 1.0) -> "Counts":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Counts(*(keep * mine + theirs for mine, theirs in pairs))


class Outage(msgspec.Struct):
    feed: str
    start: float
    end: float | None = None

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

    def observe(self, counts: Counts, start: float, end: float, window: float, half_life: float) -> None:
        """Take in the matured requests from `start` to `end`."""
        if not (self.usual.requests or counts.shown or counts.clicked):
            return  # No client has begun to send feedback.
        since = start if self.unjudged_since is None else self.unjudged_since
        self.unjudged, self.unjudged_since = self.unjudged.plus(counts), since
        evidence = _evidence(self.unjudged, self.usual)
        ongoing = self.ongoing()
        # Clicks trail their impressions, so labels are short of some for a window on either side.
        if broken := next((feed for feed, ratio in evidence if ratio > _BROKEN), None):
            self.unusual = self.unusual.plus(self.unjudged, keep=bool(ongoing))
            if not ongoing:
                self.outages.append(Outage(broken, since - window))
        elif all(ratio < _SOUND for _, ratio in evidence):
            if ongoing:
                ongoing.end = end + window
            else:
                keep = 0.5 ** ((end - since) / half_life) if self.usual.clicks > _KEPT_CLICKS else 1.0
                self.usual = self.usual.plus(self.unjudged, keep)
        else:
            return
        self.unjudged, self.unjudged_since = Counts(), None

    def accept(self, exclusions: Sequence[Exclusion]) -> None:
        """An operator who brings back the start of an ongoing outage accepts its rates as usual."""
        ongoing = self.ongoing()
        if ongoing and any(entry.undo and entry.start <= ongoing.start < entry.end for entry in exclusions):
            self.outages.remove(ongoing)
            self.usual, self.unjudged, self.unjudged_since = self.unusual, Counts(), None

    def ongoing(self) -> Outage | None:
        return next((outage for outage in self.outages if outage.end is None), None)

    def broken_at(self, time: float) -> str | None:
        return next((outage.feed for outage in self.outages if outage.span[0] <= time < outage.span[1]), None)


def _evidence(seen: Counts, usual: Counts) -> list[tuple[str, float]]:
    """For each way of breaking, how much better it explains the counts than the usual rates do."""
    if usual.clicks < _LEARNT_FROM_CLICKS or not usual.shown:
        least_clicks = seen.predicted / _MOST_OVERPREDICTION
        return [
            ("shown", _ratio(seen.shown, seen.clicked, _FALL)),
            ("click", _ratio(seen.clicks, least_clicks, _FALL)),
        ]
    shown, clicks = seen.requests * usual.shown / usual.requests, seen.shown * usual.clicks / usual.shown
    # With no shown reports every click looks like a rise, so the rise is held against both expectations.
    most_clicks = max(clicks, seen.requests * usual.clicks / usual.requests)
    return [
        ("shown", _ratio(seen.shown, shown, _FALL)),
        ("click", _ratio(seen.clicks, clicks, _FALL)),
        ("click", _ratio(seen.clicks, most_clicks, _RISE)),
    ]


def _ratio(count: float, expected: float, factor: float) -> float:
    return count * math.log(factor) + expected * (1 - factor)
