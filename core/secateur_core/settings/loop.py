"""Settings for the controller, rollouts and the re-prune job."""

import re
from datetime import UTC, datetime
from typing import Annotated

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt

from secateur_core.settings.section import Section, Share

HOUR, DAY = 3_600.0, 86_400.0
_SECONDS_IN = {"s": 1.0, "m": 60.0, "h": HOUR, "d": DAY}


def _read_duration(value: object) -> object:
    if isinstance(value, str) and (match := re.fullmatch(r"\s*([\d.]+)\s*([smhd])\s*", value)):
        return float(match[1]) * _SECONDS_IN[match[2]]
    return value


def _check_schedule(expression: str) -> str:
    try:
        next(CronSim(expression, datetime.now(UTC)))
    except (CronSimError, StopIteration) as error:
        raise ValueError(f"{expression!r} is not a cron expression that ever fires. {error}") from None
    return expression


def _check_stages(stages: tuple[float, ...]) -> tuple[float, ...]:
    if not stages or list(stages) != sorted(set(stages)) or stages[0] < 0.0001 or stages[-1] > 0.5:
        raise ValueError("give rising shares from 0.01% up to 50%")
    return stages


Duration = Annotated[float, BeforeValidator(_read_duration), Field(gt=0, allow_inf_nan=False)]
"""Seconds, written as `3600`, `90s`, `15m`, `1h` or `14d`."""

DurationOrNever = Annotated[float, BeforeValidator(_read_duration), Field(ge=0, allow_inf_nan=False)]
"""0 is never."""

Limit = Annotated[Share, Field(gt=0, lt=1)]


class LoopSettings(Section):
    control_port: Annotated[int, Field(ge=1, le=65535)] = 3001
    tick: Duration = 15.0
    attribution_window: Duration = HOUR
    replica_patience: Duration = HOUR
    """How long a silent replica holds the labelling back."""
    period: Duration = DAY
    """The step in which live quality is summed and drawn."""

    stages: Annotated[tuple[Share, ...], AfterValidator(_check_stages)] = (0.05, 0.25, 0.5)
    deadline: Duration = 14 * DAY
    approval: bool = False
    holdback: Annotated[Share, Field(le=0.25)] = 0.0
    ctr_margin: Limit = 0.05
    """A fall in CTR that has to be ruled out before a promotion, for as long as `ctr_patience`."""
    ctr_patience: Duration = DAY
    ctr_floor: Limit = 0.2
    """A fall in CTR that always has to be ruled out."""
    error_limit: Limit = 0.01
    latency_ceiling_ms: PositiveFloat = 50.0

    staleness_limit: Limit = 0.02
    calibration_limit: Limit = 0.1
    feature_drift_limit: PositiveFloat = 0.25

    refresh: DurationOrNever = DAY
    """How often the controller gives the live versions what the newest labels teach."""

    run_schedule: bool = True
    schedule: Annotated[str, AfterValidator(_check_schedule)] = "0 0 1 * *"
    cooldown: Duration = 7 * DAY
    prometheus: Annotated[str, Field(pattern=r"^https?://")] | None = None
    reading_max_age: Duration = 900.0
    history: Duration = 365 * DAY
    half_life: Duration = 90 * DAY
    max_training_rows: PositiveInt = 10_000_000
    min_fresh_rows: PositiveInt = 2_000

    @property
    def allowed_lag(self) -> float:
        """A labelled file is cut four times in a window, so that much lag is usual."""
        return self.attribution_window / 4 + self.reading_max_age

    @property
    def unread_seconds(self) -> float:
        """For how long the controller may need a segment while it keeps up, with room for a restart."""
        return 2 * (self.attribution_window + self.tick)
