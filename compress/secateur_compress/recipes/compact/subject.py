"""A built-in ranker as the pipeline's subject."""

import json
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import torch
from scipy.special import expit

from secateur_compress.learning.calibration import imitate
from secateur_compress.learning.network import Layout, Network, Scores
from secateur_compress.learning.precision import choose_device, mixed_precision
from secateur_compress.learning.rows import HeldOut, Shards
from secateur_compress.learning.weights import load_network, save_network
from secateur_compress.parents.built_in.models import Parent
from secateur_compress.pipeline.export import SAMPLE_ROWS, check_export, write_sample
from secateur_compress.pipeline.gate import judge_ranking
from secateur_compress.pipeline.subject import Layer, Recovery
from secateur_compress.recipes.compact import cutting
from secateur_compress.recipes.compact.conversion import full_form
from secateur_compress.recipes.compact.distillation import Lessons, distil
from secateur_compress.recipes.compact.form import Compact
from secateur_compress.recipes.compact.lowering import lower
from secateur_compress.recipes.compact.plan import Plan, Planner
from secateur_compress.recipes.compact.vocabulary import Selection, Vocabulary
from secateur_core.errors import InputError
from secateur_core.features.schema import IDS, Schema
from secateur_core.features.scorer import Scorer
from secateur_core.home.manifest import MODEL, SCHEMA, WEIGHTS, Verdict
from secateur_core.quality.metrics import auc
from secateur_core.settings import Settings

TRIAL_STEPS, FINAL_STEPS = 3000, 9000

# A trial that is this many budgets short after this share of its steps is given up.
_HOPELESS, _FIRST_LOOK = 5, 0.15
_FIT_ROWS = 8192
# Cutting each field in turn takes time with the square of their number. Past this, one gradient stands in.
_MOST_FIELDS_CUT = 96
_RATES = "rates.json"


class RankerSubject:
    def __init__(
        self,
        parent: Parent,
        parent_folder: Path,
        shards: Shards,
        valid: HeldOut,
        test: HeldOut,
        settings: Settings,
        fingerprint: str,
    ) -> None:
        self.parent_folder, self.fingerprint = parent_folder, fingerprint
        self._parent, self._valid, self._test = parent, valid, test
        self._seed, self._device = settings.train.seed, settings.train.device
        self._effort, self._budget = settings.compress.effort, settings.compress.budget_for("auc")
        self._rows = shards.rows
        scorer = Scorer.from_folder(parent_folder)
        schema, layout = scorer.schema, Layout.of(scorer.schema)
        self._valid_ids = torch.from_numpy(scorer.encoder.encode_frame(valid.frame)[IDS])
        self._parent_valid = scorer.score_inputs({IDS: self._valid_ids.numpy()})
        self._parent_test = scorer.score_frame(test.frame)

        random = np.random.default_rng(self._seed)
        self._lessons = Lessons.prepare(
            parent.to(choose_device(self._device)), layout, shards, self._effort, random
        )
        self._fit_ids = self._lessons.ids[:_FIT_ROWS].clone()
        self._full = cutting.rotate(full_form(parent.cpu(), self._fit_ids), layout, self._fit_ids)
        curvatures = cutting.field_curvatures(self._full, layout, self._fit_ids)
        table = self._full.table.weight.detach()
        self._vocabulary = Vocabulary(schema, table, torch.from_numpy(shards.counts), curvatures)

        self._probe_ids = self._valid_ids[:: 1 + len(self._valid_ids) // (2 * _FIT_ROWS)]
        self._probe_truth = expit(self._full.predict(self._probe_ids.numpy()))
        goal = settings.compress.goal if settings.compress.rate is None else None
        self._planner = Planner(schema, self._full.shape, _kept_columns(schema, settings), goal)

    def layers(self) -> list[Layer]:
        return self._planner.layers()

    def probe(self, layer: str, rate: float) -> float:
        """The AUC that would be lost if the uncut model were the truth: far less noisy than on labels."""
        plan, lasting = self._planner.probe(layer, rate)
        if not any(plan.fields):
            return 1.0
        logits, truth = self._probe_logits(plan), self._probe_truth
        labels, weights = np.repeat([1, 0], len(truth)), np.concatenate([truth, 1 - truth])
        loss = 1 - auc(labels, np.tile(logits, 2), weights) / auc(labels, np.tile(truth, 2), weights)
        return loss * lasting

    def _probe_logits(self, plan: Plan) -> np.ndarray:
        if len(plan.fields) > _MOST_FIELDS_CUT and not all(plan.fields):
            return self._without_fields[plan.fields.index(False)]
        student, selection = self._cut(self._full, self._planner.plan({}), plan)
        with mixed_precision(torch.device("cpu")):
            return student.predict(selection.ids(self._probe_ids).numpy())

    @cached_property
    def _without_fields(self) -> np.ndarray:
        return cutting.logits_without_fields(self._full, self._vocabulary.layout, self._probe_ids).numpy()

    @cached_property
    def _whole_cost(self) -> float:
        return self._cost(self._planner.plan({})) if self._planner.goal else _parameters(self._parent)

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
        if (after.dimension, after.bits) != (before.dimension, before.bits) and source is not self._full:
            source = cutting.rotate(source, Layout.of(old.schema), ids)
        table = self._vocabulary.merge(source.table.weight.detach()[:, : after.dimension], old, new)
        student = cutting.cut_inputs(source, ids, new.fields[old.fields], table, after.bits)
        hidden = [width for width, existed in zip(after.hidden, before.hidden, strict=True) if existed]
        return cutting.cut_units(student, new.ids(self._fit_ids), hidden, after.squares), new

    def trial(self, rates: Mapping[str, float], start: Path | None, folder: Path, final: bool) -> Recovery:
        network: Network = self._parent
        plan = self._planner.plan(rates)
        if rates:
            network, selection = self._recover(plan, start, final)
        else:
            selection = self._select(plan)
        ids = selection.ids(self._valid_ids).numpy()
        onnx.save(lower(network), folder / MODEL)
        check_export(Scores(network), {IDS: ids}, folder / MODEL, tolerance=1e-5)
        save_network(network, folder / WEIGHTS)
        write_sample({IDS: ids[:SAMPLE_ROWS]}, folder)
        (folder / SCHEMA).write_bytes(selection.schema.to_json())
        (folder / _RATES).write_text(json.dumps(dict(rates)))
        scores = Scorer.from_folder(folder).score_inputs({IDS: ids})
        return Recovery(
            valid=judge_ranking(self._valid.outcomes, self._parent_valid, scores, self._budget),
            parameter_rate=1 - _parameters(network) / _parameters(self._parent),
            notes=self._describe(plan, selection) if rates else (),
        )

    def _recover(self, plan: Plan, start: Path | None, final: bool) -> tuple[Compact, Selection]:
        source = load_network(start / WEIGHTS) if start else self._full
        assert isinstance(source, Compact)
        before = self._planner.plan(json.loads((start / _RATES).read_text()) if start else {})
        student, selection = self._cut(source, before, plan)
        cutting.balance(student, selection.ids(self._fit_ids))
        # A short log holds less to learn.
        steps = (FINAL_STEPS if final else TRIAL_STEPS) * self._effort * min(1.0, self._rows / 150_000) ** 0.5
        # And a wide model has lost less, while its steps take longer.
        steps *= min(1.0, 48 / max(plan.hidden))
        random, device = (
            np.random.default_rng(abs(hash((self._seed, final, plan)))),
            choose_device(self._device),
        )
        valid_ids = selection.ids(self._valid_ids).numpy()
        for share in (1.0,) if final else (_FIRST_LOOK, 1 - _FIRST_LOOK):
            distil(student, selection, self._lessons, max(10, round(share * steps)), random, device)
            if share == _FIRST_LOOK and self._hopeless(student.predict(valid_ids)):
                break
        student.round_weights()
        logits = student.predict(valid_ids)
        student.recalibrate(*imitate(logits, self._valid.outcomes, self._parent_valid))
        return student, selection

    def _hopeless(self, logits: np.ndarray) -> bool:
        outcomes = self._valid.outcomes
        found, wanted = (
            auc(outcomes.labels, each, outcomes.weights) for each in (logits, self._parent_valid)
        )
        return 1 - found / wanted > _HOPELESS * self._budget

    def _describe(self, plan: Plan, selection: Selection) -> tuple[str, ...]:
        schema = self._vocabulary.schema
        ids = sum(len(field.vocabulary) for field in selection.schema.fields)
        widths = " → ".join(str(width) for width in plan.hidden if width)
        notes = [
            f"Kept {ids:,} of {self._vocabulary.ids:,} ids, {plan.dimension} dimensions at {plan.bits} bits, "
            f"hidden widths {widths} and {plan.squares} interaction terms."
        ]
        if dropped := [
            field.name for field, kept in zip(schema.fields, plan.fields, strict=True) if not kept
        ]:
            notes.append(f"Fields that no longer matter: {', '.join(dropped)}.")
        return tuple(notes)

    def judge(self, folder: Path) -> Verdict:
        scores = Scorer.from_folder(folder).score_frame(self._test.frame)
        return judge_ranking(self._test.outcomes, self._parent_test, scores, self._budget)


def _kept_columns(schema: Schema, settings: Settings) -> frozenset[str]:
    wanted, known = frozenset(settings.compress.keep), frozenset(column.name for column in schema.columns)
    if unknown := wanted - known - {"*"}:
        raise InputError(
            f"Cannot keep {', '.join(map(repr, sorted(unknown)))}: the model has no such column."
        )
    return known if "*" in wanted else wanted


def _parameters(network: Network) -> int:
    return sum(weight.numel() for weight in network.parameters())
