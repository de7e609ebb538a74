"""The prune recipe as the pipeline's subject, for any PyTorch module."""

import copy
import hashlib
import json
import math
import shutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from secateur_compress.learning.precision import choose_device, seeded
from secateur_compress.learning.weights import Weights
from secateur_compress.parents.module import storage
from secateur_compress.parents.module.batches import Batches, Rows, Shuffled, endlessly
from secateur_compress.parents.module.metrics import metric_name
from secateur_compress.parents.module.problem import Problem, export
from secateur_compress.parents.module.rankers import calibrate
from secateur_compress.parents.module.shapes import tensors_of
from secateur_compress.parents.module.wrappers import Ranker, Wrapper, predict
from secateur_compress.parents.parent import Parent
from secateur_compress.pipeline.subject import SCAN_RATES, Layer, Outcome, Recovery
from secateur_compress.recipes.prune import graph
from secateur_compress.recipes.prune.evidence import Evidence, draw
from secateur_compress.recipes.prune.padding import skipping_padding
from secateur_compress.recipes.prune.plan import ALL_LAYERS, Plan, Pruner, Rates
from secateur_compress.recipes.prune.sparse import WeightPlan
from secateur_compress.recipes.prune.structured import UnitPlan
from secateur_compress.recipes.prune.training import Course, gradual_cuts, train, weight_scale
from secateur_compress.teaching.lessons import Teaching
from secateur_core.errors import InputError
from secateur_core.home.manifest import MODEL, WEIGHTS, Recipe, Verdict
from secateur_core.settings import Settings
from secateur_core.settings.compression import CompressSettings

EPOCHS, FEWEST_STEPS = 4, 400
TRIAL_SHARE = 0.3
"""How much of the recovery a trial of a search gets. A finalist gets the rest."""

_PROBE_ROWS, _PROBE_VALUES = (256, 4096), 1 << 20
_STEP_SIZE, _GENTLEST = 0.03, 0.02
_STATE, _RATES, _RECOVERY, _CHECKPOINT = (
    "state.safetensors",
    "rates.json",
    "recovery.json",
    "checkpoint.safetensors",
)
_NO_SPEED = (
    "Sparse weights make the file smaller. They do not make it faster: onnxruntime multiplies the zeros too."
)


def problem_of(parent: Parent, settings: Settings, problem: Problem | None = None) -> Problem:
    """The parent's, with what the gate asks of a ranker."""
    if (problem := problem or parent.problem()) is None:
        raise InputError(
            "The prune recipe cuts a PyTorch module, and this parent is none. Use the compact recipe."
        )
    exams = parent.exams(settings.compress.target) if parent.is_ranker else ()
    return replace(problem, exams=tuple(held.outcomes for held, _ in exams))


def lessons_for(
    parent: Parent, problem: Problem, settings: Settings, teaching: Teaching | None = None
) -> Batches | None:
    """What a ranker's recovery distils."""
    if problem.schema is None or settings.prune.recovery != "distil" or settings.prune.epochs == 0:
        return None
    lessons = (teaching or Teaching(parent, settings)).lessons(problem.schema)
    rows = Rows(tuple(map(torch.from_numpy, lessons.inputs.values())), torch.from_numpy(lessons.logits))
    assert isinstance(problem.train, Shuffled)
    return Shuffled(rows, problem.train.size)


class ModuleSubject:
    recipe: Recipe = "prune"
    threads = 1
    has_lossless = True

    def __init__(
        self, problem: Problem, settings: Settings, parent_folder: Path, lessons: Batches | None = None
    ) -> None:
        self.problem, self._lessons = problem, lessons
        self.parent_folder = parent_folder
        self._prune = settings.prune
        self._seed = settings.train.seed
        self._device = settings.train.device
        choose_device(self._device)
        self.plan = _plan(problem, settings)
        self.compress = self._search_settings(settings.compress)
        self.budget = self.compress.budget_for(metric_name(problem.metric))

    def _search_settings(self, asked: CompressSettings) -> CompressSettings:
        """A pattern asks for every layer that can take it, unless a budget or a lower rate says otherwise."""
        if self._prune.block is None or (asked.rate is None and (asked.budget or asked.latency_ms)):
            return asked
        reach, nominal = 1 - self.cost({ALL_LAYERS: 1}), 1 - self._prune.block[0] / self._prune.block[1]
        if asked.rate is not None and not reach <= asked.rate <= nominal:
            return asked
        self._prune = self._prune.model_copy(update={"allocation": "equal"})
        return asked.model_copy(update={"rate": reach})

    @cached_property
    def fingerprint(self) -> str:
        problem = self.problem
        recipe = self._prune.model_dump_json(exclude={"checkpoint_seconds"}), self._seed, len(problem.train)
        quality = self.judge_valid(self._parent_valid).parent
        digest = hashlib.sha256(repr((recipe, quality, repr(problem.wrapper))).encode())
        rows = (problem.valid, problem.test, *self._batches)
        data = [tensor for each in rows for tensor in (*each.inputs, each.target)]
        for tensor in (*tensors_of(problem.wrapper).values(), *data, self._parent_valid):
            digest.update(tensor.detach().contiguous().numpy().data)
        return digest.hexdigest()

    def layers(self) -> list[Layer]:
        most = max((layer.max_rate for layer in self.plan.layers), default=0)
        if self._prune.allocation == "sensitivity" or not most:
            return self.plan.layers
        stepped = self._prune.block is not None
        scanned = () if stepped else tuple(rate for rate in SCAN_RATES if rate <= most)
        return [Layer(name=ALL_LAYERS, max_rate=most, scan_rates=scanned or (most,), stepped=stepped)]

    def cost(self, rates: Rates) -> float:
        return self.plan.cost(rates)

    def probe(self, layer: str, rate: float) -> float:
        return self._damage({layer: rate})

    def trial(self, rates: Rates, start: Path | None, folder: Path, final: bool) -> Recovery:
        if final and start and self.compress.rate is not None:
            # With no search to keep short, the first trial has had all the recovery.
            shutil.copytree(start, folder, dirs_exist_ok=True)
            return Recovery.model_validate_json((folder / _RECOVERY).read_text())
        share = 1 if self.compress.rate is not None else 1 - TRIAL_SHARE if final else TRIAL_SHARE
        student, pruner = self.recovered(rates, self.steps(share), start, folder / _CHECKPOINT)
        export(student, self.problem.valid, folder)
        graph.optimise(folder / MODEL)
        reached = {f"rate/{name}": torch.tensor(rate) for name, rate in pruner.reached().items()}
        self.problem.write_beside(student, folder, reached)
        state = {name: value.cpu().contiguous() for name, value in pruner.state().items()}
        safetensors.torch.save_file(state, folder / _STATE)
        outputs = self.problem.run(folder, self.problem.valid)
        recovery = Recovery(
            valid=(verdict := self.judge_valid(outputs)),
            chance=self.problem.foresee(self._parent_valid, outputs, verdict),
            parameter_rate=pruner.removed() / sum(each.numel() for each in self.problem.wrapper.parameters()),
            notes=(self._recipe(), *[_NO_SPEED] * isinstance(self.plan, WeightPlan)) if rates else (),
        )
        (folder / _RATES).write_text(json.dumps(dict(rates)))
        (folder / _RECOVERY).write_text(recovery.model_dump_json())
        (folder / _CHECKPOINT).unlink(missing_ok=True)
        return recovery

    def judge(self, folder: Path) -> Verdict:
        test = self.problem.test
        return self.problem.judge(self._parent_test, self.problem.run(folder, test), test, self.budget)

    def judge_valid(self, outputs: Tensor) -> Verdict:
        return self.problem.judge(self._parent_valid, outputs, self.problem.valid, self.budget)

    def steps(self, share: float) -> int:
        epochs, batches = self._prune.epochs, len(self.problem.train)
        steps = max(EPOCHS * batches, FEWEST_STEPS) if epochs is None else epochs * batches
        return math.ceil(steps * self.compress.effort * share)

    def recovered(
        self, rates: Rates, steps: int, start: Path | None = None, checkpoint: Path | None = None
    ) -> tuple[Wrapper, Pruner]:
        """A pruned copy of the parent, on the CPU."""
        device, prune = choose_device(self._device), self._prune
        student = copy.deepcopy(self.problem.wrapper).to(device)
        pruner = self.plan.pruner(student.model)
        if not any(rates.values()):
            return student.cpu(), pruner
        before: Rates = {}
        if start:
            pruner.resume(safetensors.torch.load_file(start / _STATE))
            storage.restore(student.model, Weights.read(start / WEIGHTS))
            before = json.loads((start / _RATES).read_text())
        # RigL and SR-STE are defined at constant sparsity.
        gradual = prune.schedule == "gradual" and prune.chosen_method in ("structured", "unstructured")
        cuts = {} if before == rates else gradual_cuts(before, rates, steps) if gradual else {0: rates}
        rate = prune.learning_rate or (self._learning_rate(rates) if steps else 0)
        course = Course(
            steps,
            rate,
            prune.recovery == "distil",
            cuts,
            self._seed,
            device,
            checkpoint,
            prune.checkpoint_seconds,
            self._lessons,
        )
        train(self.problem, student, course, pruner)
        student.cpu()
        if isinstance(student, Ranker):
            calibrate(student, self.problem.valid, self._parent_valid)
        return student, pruner

    def explained(self, outcome: Outcome) -> Outcome:
        """With the rates that each layer really reached, after rounding or under a shared threshold."""
        extras = Weights.read(outcome.folder / WEIGHTS).extras
        rates = {layer.name: float(extras.get(f"rate/{layer.name}", 0)) for layer in self.plan.layers}
        shared = [layer for layer in outcome.layers if layer.name == ALL_LAYERS]
        return replace(outcome, layers=(*shared, *self.plan.layers), rates=outcome.rates | rates)

    def _recipe(self) -> str:
        prune = self._prune
        pattern = " {}:{}".format(*prune.block) if prune.block else ""
        recovery = (
            {"distil": "distillation", "finetune": "finetuning"}[prune.recovery] if self.steps(1) else "none"
        )
        method = f"Recipe: prune. Method: {prune.chosen_method}{pattern}."
        return f"{method} Criterion: {prune.chosen_criterion}. Recovery: {recovery}."

    def _learning_rate(self, rates: Rates) -> float:
        """A mild cut needs only gentle steps, and large ones would undo more than they mend."""
        severity = min(max(math.sqrt(self._damage(rates)), _GENTLEST), 1)
        return _STEP_SIZE * severity * weight_scale(self.problem.wrapper)

    def _damage(self, rates: Rates) -> float:
        """The relative rise in the training loss that this cut is expected to cause, before any recovery.

        It is measured against the parent's outputs, which takes far fewer rows than against labels.
        """
        student, evidence = copy.deepcopy(self._evidence.wrapper), self._evidence
        with seeded(self._seed):
            self.plan.pruner(student.model).cut(rates, evidence)
        rows, parent, loss = self._probe_rows
        with skipping_padding(student):
            outputs = predict(student, rows.inputs, self.problem.batch)
        return max(float(self.problem.objective.divergence(outputs, parent)), 0) / loss

    @cached_property
    def _probe_rows(self) -> tuple[Rows, Tensor, float]:
        problem = self.problem
        values = sum(tensor[0].numel() for tensor in problem.valid.inputs)
        count = min(max(_PROBE_VALUES // values, _PROBE_ROWS[0]), _PROBE_ROWS[1])
        rows = problem.valid[:: max(len(problem.valid) // count, 1)][:count]
        parent = predict(self._evidence.wrapper, rows.inputs, problem.batch)
        return rows, parent, max(abs(float(problem.objective.loss(parent, rows))), 1e-6)

    @cached_property
    def _batches(self) -> list[Rows]:
        with seeded(self._seed):
            return draw(endlessly(self.problem.train))

    @cached_property
    def _evidence(self) -> Evidence:
        parent = copy.deepcopy(self.problem.wrapper).to(choose_device(self._device))
        return Evidence(parent, self.problem.objective, self._batches)

    @cached_property
    def _parent_valid(self) -> Tensor:
        """Part of the fingerprint, and so at hand before the subject travels to workers without the file."""
        return self.problem.run(self.parent_folder, self.problem.valid)

    @cached_property
    def _parent_test(self) -> Tensor:
        return self.problem.run(self.parent_folder, self.problem.test)


def _plan(problem: Problem, settings: Settings) -> Plan:
    if settings.prune.chosen_method != "structured":
        return WeightPlan(problem.wrapper.model, settings.prune)
    # A rate that the user names is a share of the parameters, unless the goal is speed.
    blend = 0.5 if settings.compress.rate is None else 0
    speed_share = {"speed": 1, "size": 0, "balanced": blend}[settings.compress.goal]
    return UnitPlan(problem.wrapper, problem.valid[:8].inputs, settings.prune, speed_share)
