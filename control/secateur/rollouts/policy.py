"""What to do with a ramp or a refresh, given the evidence. The controller and the simulations ask here."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from secateur.monitoring.figures import LEAST_PERIODS, Comparison, Interval, Paired, RefreshEffect
from secateur.rollouts import transitions
from secateur_core.home.rollout import Ramp, Rollout
from secateur_core.settings.compression import LOG_LOSS_LIMIT
from secateur_core.settings.loop import LoopSettings

_BAD_DAYS_LOG_LOSS = 0.1
"""A day on which everyone clicks more can favour the model with the higher scores by this much."""


@dataclass(frozen=True)
class Decision:
    action: Literal["wait", "ask", "advance", "promote", "rollback", "expire"]
    """`ask` is a wait for an operator's approval."""
    reason: str


def decide(
    rollout: Rollout,
    seen: Comparison,
    settings: LoopSettings,
    budget: float,
    now: float,
    broken_feed: str | None = None,
    metric: str = "AUC",
) -> Decision:
    """`metric` is the title of what the model is judged by."""
    ramp = rollout.ramp
    assert ramp
    # Errors and latency need no labels, so a broken feed does not hide them.
    if fault := serving_fault(seen, settings) or (None if broken_feed else harm(seen, budget, metric)):
        return Decision("rollback", f"{ramp.candidate} was sent back: {fault}.")
    if broken_feed:
        return Decision("wait", f"Decisions are held, because the {broken_feed} feed looks broken.")
    if rollout.paused_at is not None:
        return Decision("wait", "The rollout is paused.")
    overdue, loss = now >= ramp.deadline, seen.pooled and seen.pooled.auc_at_one_look
    if not (lacking := _lacking(ramp, seen, settings, budget, now, metric)):
        paired = _deciding(ramp, seen)
        assert paired
        proof = (
            f"its loss against {rollout.incumbent} is {_auc_loss(ramp, paired, now)} of {metric}, within "
            f"{budget:.2%}"
        )
        if ramp.in_last_stage:
            proof += f", and its change in CTR is {seen.ctr_change}"
    elif overdue and not (loss and loss.upper < 0):
        return Decision("expire", f"{ramp.candidate} was still undecided at its deadline: {lacking}.")
    elif overdue and loss and (seen.stage_clicks or not ramp.stage):
        proof = (
            f"time is up, no guard is against it, and it beats {rollout.incumbent} by {loss.negated()} of "
            f"{metric}"
        )
    else:
        return Decision("wait", f"{ramp.candidate} waits: {lacking}.")
    goal = "all traffic" if ramp.in_last_stage else f"{ramp.stages[ramp.stage + 1] * 100:g}% of units"
    if settings.approval and (ramp.stage == 0 or ramp.in_last_stage) and ramp.approved_stage != ramp.stage:
        return Decision(
            "ask", f"{ramp.candidate} is ready for {goal}: {proof}. Run `secateur rollout approve`."
        )
    return Decision(
        "promote" if ramp.in_last_stage else "advance", f"{ramp.candidate} takes {goal}: {proof}."
    )


def carry_out(rollout: Rollout, decision: Decision, seen: Comparison, now: float) -> Rollout | None:
    """The revision that a decision leads to, with its evidence. None if it changes nothing."""
    match decision.action:
        case "advance":
            revised = transitions.advance(rollout, decision.reason, now)
        case "promote":
            revised = transitions.promote(rollout, seen.version, "controller", decision.reason)
        case "rollback" | "expire":
            revised = transitions.end_trial(rollout, decision.action, "controller", decision.reason)
        case _:
            return None
    return revised.model_copy(update={"evidence": msgspec.to_builtins(seen)})


def serving_fault(seen: Comparison, settings: LoopSettings) -> str | None:
    if seen.error_rate and seen.error_rate.lower > settings.error_limit:
        return f"it failed on {seen.error_rate.estimate:.1%} of its requests"
    if seen.extra_slow_rate and seen.extra_slow_rate.lower > settings.error_limit:
        ceiling = settings.latency_ceiling_ms
        return f"{seen.extra_slow_rate.estimate:.1%} more of its requests took over {ceiling:g} ms"
    return None


def harm(seen: Comparison, budget: float, metric: str = "AUC") -> str | None:
    if seen.sample_ratio_mismatch:
        return "the arms' numbers of units do not match their shares, so the experiment is broken"
    if worse := _past_margins(seen.balanced or seen.pooled, budget, metric):
        return worse
    if seen.ctr_change and seen.ctr_change.upper < 0:
        return f"it changed CTR by {seen.ctr_change}"
    return None


def refresh_harm(
    effect: RefreshEffect, settings: LoopSettings, budget: float, metric: str = "AUC"
) -> str | None:
    """One refresh is judged by its order alone and by a wide margin, since a bad day upsets any base rate."""
    margin = max(settings.staleness_limit, budget)
    if effect.latest and effect.latest.auc.lower > margin:
        return f"it loses {effect.latest.auc} of {metric}, and {margin:.2%} is allowed"
    return _past_margins(effect.recent, budget, metric)


def _past_margins(paired: Paired | None, budget: float, metric: str) -> str | None:
    if paired and paired.auc.lower > budget:
        return f"it loses {paired.auc} of {metric}, and {budget:.2%} is allowed"
    if paired and paired.log_loss.lower > (
        LOG_LOSS_LIMIT if paired.periods >= LEAST_PERIODS else _BAD_DAYS_LOG_LOSS
    ):
        return f"its log loss is higher by {paired.log_loss}, and {LOG_LOSS_LIMIT:.0%} is allowed"
    return None


def _deciding(ramp: Ramp, seen: Comparison) -> Paired | None:
    # A small arm takes long to fill, so only the step to all traffic waits for the arms to weigh the same.
    return seen.balanced if ramp.in_last_stage else seen.pooled


def _auc_loss(ramp: Ramp, paired: Paired, now: float) -> Interval:
    """The last stage ends at the deadline either way, so that look needs no allowance for later ones."""
    return (ramp.in_last_stage and now >= ramp.deadline and paired.auc_at_one_look) or paired.auc


def _lacking(
    ramp: Ramp, seen: Comparison, settings: LoopSettings, budget: float, now: float, metric: str
) -> str | None:
    """What the evidence for the next step still lacks."""
    if ramp.stage and not seen.stage_clicks:
        return "no click from this stage has matured yet"
    paired = _deciding(ramp, seen)
    if paired is None:
        return f"{seen.impressions:,} matured impressions with {seen.clicks:,} clicks are too few to judge"
    for name, loss, margin in (
        (metric, _auc_loss(ramp, paired, now), budget),
        ("log loss", paired.log_loss, LOG_LOSS_LIMIT),
    ):
        if loss.upper >= margin:
            need = _traffic_needed(seen.impressions, loss.upper - loss.estimate, margin - loss.estimate)
            return f"its loss in {name} is {loss}, not yet shown to be within {margin:.2%}; {need}"
    if not ramp.in_last_stage:
        return None
    patient = now - ramp.stage_started < settings.ctr_patience
    fall = min(settings.ctr_margin, settings.ctr_floor) if patient else settings.ctr_floor
    return _ctr_doubt(seen.ctr_change, fall, seen.impressions)


def _ctr_doubt(change: Interval | None, fall: float, impressions: int) -> str | None:
    if change is None:
        return "the arms have too few clicks to compare CTR"
    if change.lower > -fall:
        return None
    need = _traffic_needed(impressions, change.estimate - change.lower, change.estimate + fall)
    return f"its change in CTR is {change}, which does not rule out a fall of {fall:.0%}; {need}"


def _traffic_needed(impressions: int, reach: float, room: float) -> str:
    """A bound's reach shrinks with the root of the traffic, and has to fit into the room."""
    if room <= 0:
        return "at this estimate no amount of traffic will show that"
    more = max(impressions * ((reach / room) ** 2 - 1), 1)
    return f"that needs about {float(f'{more:.2g}'):,.0f} more impressions"
