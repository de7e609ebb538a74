"""What has become of every acknowledged impression, and the times for which records are missing."""

from collections.abc import Mapping
from typing import SupportsInt

import msgspec

GAP_REASONS = {
    "deleted": "were deleted before the controller had read them",
    "damaged": "are damaged",
    "silent_replica": "are with a replica that has gone silent",
    "overdue": "came when those around them were no longer kept",
    "clock": "were stamped by replicas whose clocks disagreed",
}
LOSSES = ("late", "unknown", "reused_id", *GAP_REASONS)

REUSED_ID_LIMIT = 0.01
SKEW_LIMIT, SKEW_TOLERANCE = 300.0, 600.0
"""The difference between clocks that raises an alarm, and the one up to which feedback finds its request."""


class Gap(msgspec.Struct):
    """Records are missing. A request that could have had a click among them is not labelled."""

    reason: str
    start: float
    end: float
    noticed: float
    writer: str = ""
    """Set if the gap closes when this writer comes back."""


def add_gap(gaps: list[Gap], gap: Gap, window: float) -> None:
    """Gaps that are less than a window apart cost the same labels as one."""
    for known in gaps:
        alike = (known.reason, known.writer) == (gap.reason, gap.writer)
        if alike and gap.start - window <= known.end and known.start - window <= gap.end:
            if gap.start < known.start or gap.end > known.end:
                known.start, known.end = min(known.start, gap.start), max(known.end, gap.end)
                known.noticed = gap.noticed
            return
    gaps.append(gap)


class Books(msgspec.Struct, frozen=True):
    """Counts of impressions, which add up to `acknowledged`."""

    acknowledged: int = 0
    labelled: int = 0
    waiting: int = 0
    sampled_out: int = 0
    excluded: int = 0
    repeated: int = 0
    forgotten: int = 0
    lost: dict[str, int] = {}
    only_clicked: int = 0
    """Of the labelled and the excluded, those that were clicked without being listed as shown in time."""

    @staticmethod
    def of(accounted: Mapping[str, int], waiting: int, excluded: int) -> "Books":
        """The `excluded` are among those that were accounted as labelled."""
        return Books(
            acknowledged=sum(accounted.values()) - accounted.get("only_clicked", 0) + waiting,
            labelled=accounted.get("labelled", 0) - excluded,
            waiting=waiting,
            excluded=excluded,
            lost={reason: accounted.get(reason, 0) for reason in LOSSES},
            **{
                name: accounted.get(name, 0)
                for name in ("sampled_out", "repeated", "forgotten", "only_clicked")
            },
        )

    @property
    def states(self) -> dict[str, int]:
        names = ("labelled", "waiting", "sampled_out", "excluded", "repeated", "forgotten")
        return {name: getattr(self, name) for name in names} | {"lost": sum(self.lost.values())}


def count_into(counts: dict[str, int], more: Mapping[str, SupportsInt]) -> None:
    for name, count in more.items():
        counts[name] = counts.get(name, 0) + int(count)
