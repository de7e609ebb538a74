"""The compact recipe as the pipeline's subject: distil a roomy student, then cut it down."""

import copy
import hashlib
import json
import math
import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from scipy.special import expit

from secateur_compress.gate.outlook import foresee_ranking
from secateur_compress.gate.verdicts import judge_ranking
from secateur_compress.learning.calibration import imitate
from secateur_compress.learning.cores import on_separate_cores
from secateur_compress.learning.network import Layout
from secateur_compress.learning.weights import Weights
from secateur_compress.pipeline.subject import Layer, Outcome, Recovery
from secateur_compress.recipes.compact import cutting
from secateur_compress.recipes.compact.distillation import distil, examples_of
from secateur_compress.recipes.compact.form import Compact
from secateur_compress.recipes.compact.plan import Plan, Planner, roomy_shapes
from secateur_compress.recipes.compact.start import new_student
from secateur_compress.recipes.compact.vocabulary import Selection, Vocabulary
from secateur_compress.recipes.compact.writing import write_child
from secateur_compress.teaching.lessons import Teaching
from secateur_core.console import say
from secateur_core.errors import InputError
from secateur_core.features.encoder import Encoder
from secateur_core.features.schema import IDS, Schema
from secateur_core.features.scorer import Scorer
from secateur_core.home.manifest import VERSION_FILES, Recipe, Verdict
from secateur_core.quality.metrics import expected_auc
from secateur_core.settings import Settings

ROOMY_ROWS, TRIAL_ROWS, FINAL_ROWS = 10e6, 7e6, 20e6
"""How many rows a student sees, on a log of `_FULL_LOG_ROWS` or more and with at most `_FULL_WEIGHTS`."""
_FULL_LOG_ROWS, _FULL_WEIGHTS = 150_000, 12_000

_ROOMY_ENOUGH = 0.9
# A trial that is this many budgets short after this share of its rows is given up.
_HOPELESS, _FIRST_LOOK = 5, 0.15
_FIT_ROWS = 8192
# Cutting each field in turn takes time with the square of their number. Past this, one gradient stands in.
_MOST_FIELDS_CUT = 96
_RATES, _STUDENT = "rates.json", "student.safetensors"


class CompactSubject:
    recipe: Recipe = "compact"
    threads = 2

    def __init__(self, teaching: Teaching, settings: Settings) -> None:
        parent, schema = teaching.parent, teaching.schema
        protected = _kept_columns(schema, settings)
        self.compress, self.parent_folder, self.has_lossless = (
            settings.compress,
            parent.folder,
            parent.servable,
        )
        self._seed, self._budget = settings.train.seed, settings.compress.budget_for("auc")
        self._valid, self._test = teaching.valid.outcomes, teaching.test
        self._parent_valid, self._parent_test = teaching.parent_valid, teaching.parent_test
        self._parent_size, self._interface = parent.parameters(), parent.interface()
        self._valid_ids = torch.from_numpy(Encoder(schema).encode_frame(teaching.valid.frame)[IDS])
        self._lessons, self._log_rows, self._taught = (
            teaching.lessons(schema),
            len(teaching.real),
            teaching.summary,
        )
        self._fit_ids = torch.from_numpy(self._lessons.inputs[IDS][:_FIT_ROWS].copy())

        layout, real_ids = Layout.of(schema), Encoder(schema).encode_frame(teaching.real)[IDS]
        uses = torch.from_numpy(np.bincount(real_ids.ravel(), minlength=schema.offsets[-1]))
        self.chance, roomy = self._roomy_student(teaching, uses)
        """That the gate would pass the student before any cut."""
        self._roomy = cutting.rotate(roomy, layout, self._fit_ids)
        curvatures = cutting.field_curvatures(self._roomy, layout, self._fit_ids)
        self._vocabulary = Vocabulary(schema, self._roomy.table.weight.detach(), uses, curvatures)
        self._uncut = roomy

        self._probe_ids = self._valid_ids[:: 1 + len(self._valid_ids) // (2 * _FIT_ROWS)]
        self._probe_truth = expit(self._roomy.predict(self._probe_ids.numpy()))
        goal = settings.compress.goal if settings.compress.rate is None else None
        self._planner = Planner(schema, roomy.shape, protected, goal)
        # A search's rates are shares of a dense ranker's cost, so they mean the same for any student.
        dense = self._cost(self._planner.dense_plan(settings.train))
        self._whole_cost = max(dense, 1.1 * self._cost(self._planner.plan({}))) if goal else self._parent_size

        digest = hashlib.sha256(
            repr((self._seed, self._whole_cost, roomy.shape, self._interface is None)).encode()
        )
        for values in (roomy.table.weight.detach().numpy(), self._parent_valid, self._parent_test):
            digest.update(values.data)
        self.fingerprint = digest.hexdigest()

    def _roomy_student(self, teaching: Teaching, uses: torch.Tensor) -> tuple[float, Compact]:
        """A larger one is tried where the first falls short."""
        schema, rate = teaching.schema, self.compress.rate
        shares = zip([teaching.parent.embeddings(), *teaching.teachers], teaching.shares, strict=True)
        sources = [(source, share) for source, share in shares if source]
        rows = teaching.real.gather_every(1 + len(teaching.real) // _FIT_ROWS)
        examples, tried = examples_of(self._lessons, self._lessons.inputs[IDS]), []
        for shape in roomy_shapes(schema, 0 if rate is None else (1 - rate) * self._parent_size):
            say(f"Distilling a student, {self._taught}")
            student = new_student(shape, schema, uses, sources, rows, self._seed)
            random, seen = np.random.default_rng(self._seed), self._rows_for(student, ROOMY_ROWS)
            on_separate_cores(
                lambda job: distil(*job), [(student, Layout.of(schema), examples, seen, random)]
            )
            calibrated = self._finished(copy.deepcopy(student), self._valid_ids.numpy())
            scores = expit(calibrated.predict(self._valid_ids.numpy()))
            tried.append((self._recovery(scores, student.size, ()).chance, student))
            if tried[-1][0] >= _ROOMY_ENOUGH or rate is not None:
                break
        return max(reversed(tried), key=lambda pair: pair[0])

    def _rows_for(self, student: Compact, rows: float) -> float:
        """A short log holds less to learn, and a wide student has lost less while its steps take longer."""
        weights = student.size - student.table.weight.numel()
        shorter = min(1.0, self._log_rows / _FULL_LOG_ROWS) * min(1.0, _FULL_WEIGHTS / weights)
        return rows * self.compress.effort * shorter**0.5

    def layers(self) -> list[Layer]:
        return self._planner.layers()

    def probe(self, layer: str, rate: float) -> float:
        """The AUC that would be lost if the uncut student were the truth: far less noisy than on labels."""
        plan, lasting = self._planner.probe(layer, rate)
        if not any(plan.fields):
            return 1.0
        truth = self._probe_truth
        return lasting * (1 - expected_auc(truth, self._probe_logits(plan)) / expected_auc(truth, truth))

    def _probe_logits(self, plan: Plan) -> np.ndarray:
        if len(plan.fields) > _MOST_FIELDS_CUT and not all(plan.fields):
            return self._without_fields[plan.fields.index(False)]
        student, selection = self._cut(self._roomy, self._planner.plan({}), plan)
        return student.predict(selection.ids(self._probe_ids).numpy())

    @cached_property
    def _without_fields(self) -> np.ndarray:
        return cutting.logits_without_fields(self._roomy, self._vocabulary.layout, self._probe_ids).numpy()

    def _cost(self, plan: Plan) -> float:
        return self._planner.cost(plan, *self._vocabulary.size(plan.fields, plan.row_rate))

    def cost(self, rates: Mapping[str, float]) -> float:
        plan = self._planner.plan(rates)
        # Dropping the last field saves nothing, so that it is never chosen.
        return self._cost(plan) / self._whole_cost if any(plan.fields) else math.inf

    def _select(self, plan: Plan) -> Selection:
        return self._vocabulary.select(torch.tensor(plan.fields), plan.row_rate)

    def _cut(self, source: Compact, before: Plan, after: Plan) -> tuple[Compact, Selection]:
        old, new = self._select(before), self._select(after)
        ids = old.ids(self._fit_ids)
        if (after.dimension, after.bits) != (before.dimension, before.bits) and source is not self._roomy:
            source = cutting.rotate(source, Layout.of(old.schema), ids)
        table = self._vocabulary.merge(source.table.weight.detach()[:, : after.dimension], old, new)
        student = cutting.cut_inputs(source, ids, new.fields[old.fields], table, after.bits)
        hidden = [width for width, existed in zip(after.hidden, before.hidden, strict=True) if existed]
        return cutting.cut_units(student, new.ids(self._fit_ids), hidden, after.squares), new

    def trial(self, rates: Mapping[str, float], start: Path | None, folder: Path, final: bool) -> Recovery:
        if not rates:
            for name in VERSION_FILES:
                if (self.parent_folder / name).exists():
                    shutil.copyfile(self.parent_folder / name, folder / name)
            return self._recovery(self._parent_valid, self._parent_size, ())
        plan = self._planner.plan(rates)
        if any(rates.values()) or final:
            student, selection = self._recover(plan, start, final)
        else:
            student, selection = copy.deepcopy(self._uncut), self._select(plan)
        Weights.of(student).write(folder / _STUDENT)
        (folder / _RATES).write_text(json.dumps(dict(rates)))
        ids = selection.ids(self._valid_ids).numpy()
        scores = write_child(self._finished(student, ids), selection.schema, ids, self._interface, folder)
        return self._recovery(scores, student.size, self._describe(plan, selection))

    def _recovery(self, scores: np.ndarray, size: int, notes: tuple[str, ...]) -> Recovery:
        verdict = judge_ranking(self._valid, self._parent_valid, scores, self._budget)
        return Recovery(
            valid=verdict,
            chance=foresee_ranking(self._valid, self._parent_valid, scores, verdict, len(self._parent_test)),
            parameter_rate=1 - size / self._parent_size,
            notes=notes,
        )

    def _recover(self, plan: Plan, start: Path | None, final: bool) -> tuple[Compact, Selection]:
        source = Weights.read(start / _STUDENT).network(Compact) if start else self._roomy
        before = self._planner.plan(json.loads((start / _RATES).read_text()) if start else {})
        student, selection = self._cut(source, before, plan)
        cutting.balance(student, selection.ids(self._fit_ids))
        examples = examples_of(
            self._lessons, selection.ids(torch.from_numpy(self._lessons.inputs[IDS])).numpy()
        )
        rows = self._rows_for(student, FINAL_ROWS if final else TRIAL_ROWS)
        random = np.random.default_rng(abs(hash((self._seed, final, plan))))
        for share in (1.0,) if final else (_FIRST_LOOK, 1 - _FIRST_LOOK):
            distil(student, Layout.of(selection.schema), examples, share * rows, random)
            if share == _FIRST_LOOK and self._hopeless(
                student.predict(selection.ids(self._valid_ids).numpy())
            ):
                break
        return student, selection

    def _finished(self, student: Compact, valid_ids: np.ndarray) -> Compact:
        student.round_weights()
        student.recalibrate(*imitate(student.predict(valid_ids), self._valid, self._parent_valid))
        return student

    def _hopeless(self, logits: np.ndarray) -> bool:
        found, wanted = (self._valid.estimate(each, "auc").value for each in (logits, self._parent_valid))
        return 1 - found / wanted > _HOPELESS * self._budget

    def _describe(self, plan: Plan, selection: Selection) -> tuple[str, ...]:
        schema = self._vocabulary.schema
        ids = sum(len(field.vocabulary) for field in selection.schema.fields)
        widths = " → ".join(str(width) for width in plan.hidden if width)
        notes = [
            f"Recipe: compact, {self._taught}.",
            f"Kept {ids:,} of {self._vocabulary.ids:,} ids, {plan.dimension} dimensions at {plan.bits} bits, "
            f"hidden widths {widths} and {plan.squares} interaction terms.",
        ]
        if dropped := [
            field.name for field, kept in zip(schema.fields, plan.fields, strict=True) if not kept
        ]:
            notes.append(f"Fields that no longer matter: {', '.join(dropped)}.")
        return tuple(notes)

    def judge(self, folder: Path) -> Verdict:
        scores = Scorer.from_folder(folder).score_frame(self._test.frame)
        return judge_ranking(self._test.outcomes, self._parent_test, scores, self._budget)

    def explained(self, outcome: Outcome) -> Outcome:
        return outcome


def _kept_columns(schema: Schema, settings: Settings) -> frozenset[str]:
    wanted, known = frozenset(settings.compress.keep), frozenset(column.name for column in schema.columns)
    if unknown := wanted - known - {"*"}:
        raise InputError(
            f"Cannot keep {', '.join(map(repr, sorted(unknown)))}: the model has no such column."
        )
    return known if "*" in wanted else wanted
