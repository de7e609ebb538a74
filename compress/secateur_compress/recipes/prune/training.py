"""Recovery: it cuts on a schedule, trains, and can go on from a checkpoint."""

import copy
import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from secateur_compress.learning.precision import mixed_precision, seeded
from secateur_compress.learning.weights import Weights
from secateur_compress.parents.module import storage
from secateur_compress.parents.module.batches import Batches, Rows, endlessly
from secateur_compress.parents.module.objective import TEMPERATURE
from secateur_compress.parents.module.problem import Problem
from secateur_compress.parents.module.wrappers import Wrapper
from secateur_compress.recipes.prune.evidence import Evidence, draw
from secateur_compress.recipes.prune.padding import skipping_padding
from secateur_compress.recipes.prune.plan import Pruner, Rates
from secateur_core.console import progress, say
from secateur_core.errors import DamagedFile, SecateurError

_CUTS, _CUTTING_SHARE = 6, 0.4
_WARM_UP = 0.03
_LABEL_SHARE = 0.1


@dataclass(frozen=True)
class Course:
    steps: int
    learning_rate: float
    distil: bool
    cuts: dict[int, Rates]
    """The rates to reach before each of these steps."""
    seed: int
    device: torch.device
    checkpoint: Path | None = None
    checkpoint_seconds: float = math.inf
    lessons: Batches | None = None
    """A ranker's rows, with its teachers' logits as targets. Other models ask their parent at each step."""


def gradual_cuts(start: Rates, end: Rates, steps: int) -> dict[int, Rates]:
    """The cubic schedule of Zhu and Gupta, 2017: large cuts while there is much to spare, then small ones."""
    cuts: dict[int, Rates] = {}
    for turn in range(_CUTS):
        left = (1 - (turn + 1) / _CUTS) ** 3
        step = round(_CUTTING_SHARE * steps * turn / (_CUTS - 1))
        cuts[step] = {name: rate - left * max(rate - start.get(name, 0), 0) for name, rate in end.items()}
    return cuts


def weight_scale(model: nn.Module) -> float:
    """The typical size of a weight. Adam's steps have the size of its learning rate, which has to suit."""
    sizes = [weight.detach().square().mean().sqrt() for weight in model.parameters() if weight.ndim > 1]
    return float(torch.stack(sizes).median())


def train(problem: Problem, student: Wrapper, course: Course, pruner: Pruner) -> None:
    """Train `student`, a copy of the problem's model on the course's device that `pruner` has not yet cut."""
    optimiser, first = _optimiser(student), 0
    if course.checkpoint and course.checkpoint.exists():
        try:
            optimiser, first = _resume(student, pruner, course.checkpoint)
            say(f"Going on from the checkpoint at step {first:,} of {course.steps:,}.")
        except DamagedFile:
            say("The checkpoint is damaged, so this recovery starts again.")
    teacher = (
        copy.deepcopy(problem.wrapper).to(course.device).eval()
        if course.distil and not course.lessons
        else None
    )
    lessons = endlessly(course.lessons) if course.lessons else None
    with ExitStack() as stack:
        stack.enter_context(seeded(course.seed + first))
        stack.enter_context(torch.enable_grad())
        if course.device.type == "cpu":  # There the fused kernel's backward pass is several times slower.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        for model in filter(None, (student, teacher)):
            stack.enter_context(skipping_padding(model))
        advance = stack.enter_context(progress("Training", course.steps - first))
        precision, channels_last = _fastest_form(problem, student, course.device)
        batches = map(_channels_last, endlessly(problem.train)) if channels_last else endlessly(problem.train)
        saved, fresh = time.monotonic(), first
        _set_training(student, course.distil)
        for step in range(first, max(course.steps, 1)):
            if step in course.cuts:
                shapes = [weight.shape for weight in student.parameters()]
                pruner.cut(course.cuts[step], Evidence(student, problem.objective, draw(batches)))
                if shapes != [weight.shape for weight in student.parameters()]:
                    optimiser, fresh = _optimiser(student), step
                _set_training(student, course.distil)
            if not course.steps:
                break
            warmth = min(1, (step - fresh + 1) / (_WARM_UP * course.steps))
            decay = min(1, (1 - step / course.steps) / (1 - _CUTTING_SHARE))
            optimiser.param_groups[0]["lr"] = course.learning_rate * warmth * decay
            with precision():
                if lessons:
                    loss = _lesson_loss(problem, student, next(lessons).to(course.device))
                else:
                    loss = _loss(problem, student, teacher, next(batches).to(course.device))
            if not loss.isfinite():
                raise SecateurError(f"The loss is not finite at step {step}. Lower prune.learning_rate.")
            loss.backward()
            del loss  # A live graph would hold each weight to its present shape.
            pruner.before_step(step, course.steps)
            optimiser.step()
            optimiser.zero_grad()
            pruner.after_step()
            advance(1)
            if course.checkpoint and time.monotonic() - saved >= course.checkpoint_seconds:
                _checkpoint(student, pruner, optimiser, step + 1, course.checkpoint)
                saved = time.monotonic()
    student.eval()


def _loss(problem: Problem, student: Wrapper, teacher: Wrapper | None, rows: Rows) -> Tensor:
    objective, output = problem.objective, student(*rows.inputs)
    if teacher is None:
        return objective.loss(output, rows)
    with torch.no_grad():
        taught = teacher(*rows.inputs)
    return objective.divergence(output, taught, TEMPERATURE) + _LABEL_SHARE * objective.loss(output, rows)


def _lesson_loss(problem: Problem, student: Wrapper, lesson: Rows) -> Tensor:
    """A ranker's labels would pull it away from the parent's calibration, which the gate holds it to."""
    return problem.objective.divergence(student(*lesson.inputs), lesson.target, TEMPERATURE)


def _set_training(student: Wrapper, distil: bool) -> None:
    """The parent's outputs regularise enough, and dropout only blurs them for a narrow model."""
    student.train()
    for module in student.modules():
        if distil and "Dropout" in type(module).__name__:
            module.eval()


def _fastest_form(
    problem: Problem, student: Wrapper, device: torch.device
) -> tuple[Callable[[], AbstractContextManager], bool]:
    """Whether to use bfloat16, and images with their channels last. A model's code may take neither."""
    objective, rows = problem.objective, problem.valid[:2].to(device)

    def runs(precision: AbstractContextManager, rows: Rows) -> bool:
        try:
            with torch.no_grad(), precision:
                student.eval()(*rows.inputs)
        except RuntimeError:
            return False
        return True

    # Eight bits are too few for a value, or for a probability near 1.
    exact = (
        objective.probabilities
        or objective.kind == "values"
        or getattr(student, "gives_probabilities", False)
    )
    mixed = not exact and runs(mixed_precision(device), rows)
    return partial(mixed_precision, device) if mixed else nullcontext, runs(
        nullcontext(), _channels_last(rows)
    )


def _channels_last(rows: Rows) -> Rows:
    inputs = (
        each.contiguous(memory_format=torch.channels_last) if each.ndim == 4 else each for each in rows.inputs
    )
    return replace(rows, inputs=tuple(inputs))


def _optimiser(student: Wrapper) -> torch.optim.Optimizer:
    return torch.optim.Adam(student.parameters(), betas=(0.9, 0.99), fused=True)


def _section(extras: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in extras.items() if name.startswith(prefix)}


def _checkpoint(
    student: Wrapper, pruner: Pruner, optimiser: torch.optim.Optimizer, step: int, path: Path
) -> None:
    extras = {f"pruner/{name}": value for name, value in pruner.state().items()}
    for index, moments in optimiser.state_dict()["state"].items():
        extras |= {f"adam/{index}/{name}": value for name, value in moments.items()}
    storage.weights_of(student.model, extras | {"step": torch.tensor(step)}).write(path)


def _resume(student: Wrapper, pruner: Pruner, path: Path) -> tuple[torch.optim.Optimizer, int]:
    stored = Weights.read(path)
    extras = stored.extras
    pruner.resume(_section(extras, "pruner/"))
    storage.restore(student.model, stored)
    optimiser = _optimiser(student)
    state = optimiser.state_dict()
    for index, weight in enumerate(student.parameters()):
        # The fused step needs each moment laid out in memory as its weight is.
        if moments := _section(extras, f"adam/{index}/"):
            state["state"][index] = {
                name: value if name == "step" else torch.empty_like(weight).copy_(value)
                for name, value in moments.items()
            }
    optimiser.load_state_dict(state)
    return optimiser, int(extras["step"])
