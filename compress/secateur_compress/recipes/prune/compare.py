"""Every criterion on one model, at the same rates."""

from secateur_compress.parents.module.wrappers import predict
from secateur_compress.parents.parent import Parent
from secateur_compress.pipeline.allocation import Allocator
from secateur_compress.recipes.prune.subject import TRIAL_SHARE, ModuleSubject, lessons_for, problem_of
from secateur_core.console import say
from secateur_core.home.manifest import Record, Verdict
from secateur_core.settings import Settings
from secateur_core.settings.pruning import CRITERIA_FOR, Criterion

_RATE = 0.5


class Standing(Record):
    criterion: Criterion
    loss_after_cut: float
    loss: float
    upper_bound: float


class Comparison(Record):
    """Relative losses on the validation rows, so that a choice made from them leaves the test rows unseen."""

    method: str
    metric: str
    rate: float
    rows: int
    criteria: tuple[Standing, ...]
    """The best first."""

    @property
    def text(self) -> str:
        return "\n".join(
            [
                f"Method {self.method} at a rate of {self.rate:.1%}. "
                f"Relative loss of {self.metric} on {self.rows:,} validation rows:",
                f"{'criterion':<10} {'after the cut':>14} {'recovered':>10} {'at most':>9}",
                *(
                    f"{each.criterion:<10} {each.loss_after_cut:>14.3%} "
                    f"{each.loss:>10.3%} {each.upper_bound:>9.3%}"
                    for each in self.criteria
                ),
            ]
        )


def compare(parent: Parent, settings: Settings) -> Comparison:
    problem = problem_of(parent, settings)
    lessons = lessons_for(parent, problem, settings)
    prune, compress = settings.prune, settings.compress
    if compress.rate is None:
        nominal = 1 - prune.block[0] / prune.block[1] if prune.block else _RATE
        compress = compress.model_copy(update={"rate": nominal})
    if prune.allocation == "sensitivity":  # Which would give each criterion other rates.
        prune = prune.model_copy(update={"allocation": "equal"})
    standings = []
    for criterion in CRITERIA_FOR[prune.chosen_method]:
        say(f"Trying the criterion {criterion}.")
        changes = {"prune": prune.model_copy(update={"criterion": criterion}), "compress": compress}
        subject = ModuleSubject(problem, settings.model_copy(update=changes), parent.folder, lessons)
        layers = subject.layers()
        unscanned = {layer.name: dict.fromkeys(layer.scan_rates, 0.0) for layer in layers}
        rates = Allocator(layers, unscanned, subject.cost).rates(subject.compress.rate or 0)
        cut, recovered = (_verdict(subject, rates, steps) for steps in (0, subject.steps(TRIAL_SHARE)))
        standings.append(
            Standing(
                criterion=criterion,
                loss_after_cut=cut.loss,
                loss=recovered.loss,
                upper_bound=recovered.upper_bound,
            )
        )
    return Comparison(
        method=prune.chosen_method,
        metric=cut.metric,
        rate=1 - subject.cost(rates),
        rows=cut.rows,
        criteria=tuple(sorted(standings, key=lambda standing: standing.loss)),
    )


def _verdict(subject: ModuleSubject, rates: dict[str, float], steps: int) -> Verdict:
    student, _ = subject.recovered(rates, steps)
    return subject.judge_valid(predict(student.served(), subject.problem.valid.inputs, subject.problem.batch))
