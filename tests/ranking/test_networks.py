import copy

import numpy as np
import onnx
import polars as pl
import pytest
import torch

from secateur_compress.learning.network import Layout, Shape
from secateur_compress.learning.row_optimiser import RowOptimiser
from secateur_compress.learning.schemas import fit_schema
from secateur_compress.parents.built_in.models import ARCHITECTURES
from secateur_compress.recipes.compact import cutting, lowering
from secateur_compress.recipes.compact.form import Compact
from secateur_compress.recipes.compact.vocabulary import Vocabulary
from secateur_compress.saving import load, save
from secateur_core.features.encoder import Encoder
from secateur_core.features.schema import Column, Field, Schema
from secateur_core.runtime import open_session

SCHEMA = Schema(
    (Column("user", "id"), Column("tags", "list"), Column("price", "quantity")),
    (
        Field("user", "id", tuple(f"u{number}" for number in range(40))),
        Field("tags", "list", tuple("abcdefgh"), width=3),
        Field("price", "bucket", edges=tuple(map(float, range(1, 9)))),
    ),
)
LAYOUT = Layout.of(SCHEMA)
_random = np.random.default_rng(0)
ROWS = [
    {"user": f"u{user}", "tags": list("abcdefgh")[user % 7 :][: price % 4], "price": price}
    for user, price in _random.integers(0, [45, 10], (600, 2)).tolist()
]
IDS = torch.from_numpy(Encoder(SCHEMA).encode_rows(ROWS)["ids"])


@torch.no_grad()
def random_parent(arch):
    torch.manual_seed(0)
    parent = ARCHITECTURES[arch](Shape(arch, (1, 3, 1), SCHEMA.offsets[-1], 4, (24, 24)))
    parent.table.weight.normal_(0, 0.4).index_fill_(0, LAYOUT.padding_rows, 0)
    parent.train()(IDS)
    parent.recalibrate(0.8, -0.3)
    return parent.eval()


@torch.no_grad()
def random_student():
    torch.manual_seed(0)
    student = Compact(Shape("compact", (1, 3, 1), SCHEMA.offsets[-1], 5, (24, 24), 6))
    for weight, spread in ((student.table.weight, 0.4), (student.curve, 0.1), (student.slope, 0.4)):
        weight.normal_(0, spread)
    student.table.weight.index_fill_(0, LAYOUT.padding_rows, 0)
    return student.eval()


def run_lowered(network, ids):
    model = lowering.lower(network)
    onnx.checker.check_model(model, full_check=True)
    return open_session(model.SerializeToString()).run(None, {"ids": ids.numpy()})[0]


def assert_same_logits(one, other, tolerance=1e-4):
    np.testing.assert_allclose(one.predict(IDS.numpy()), other.predict(IDS.numpy()), atol=tolerance)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_storing_changes_no_score(arch, tmp_path):
    save(parent := random_parent(arch), tmp_path / "weights")
    assert_same_logits(parent, load(None, tmp_path / "weights"), 0)


def test_one_gradient_foretells_what_cutting_each_field_does():
    compact = random_student()
    whole = compact.predict(IDS.numpy())
    for field, foretold in enumerate(cutting.logits_without_fields(compact, LAYOUT, IDS).numpy()):
        kept = torch.arange(3) != field
        cut = cutting.cut_inputs(compact, IDS, kept, compact.table.weight, 32)
        real = cut.predict(IDS[:, kept[LAYOUT.field_of_slot]].numpy())
        assert np.var(real - foretold) < 0.3 * np.var(real - whole)


def test_rotating_and_balancing_change_no_score():
    compact = random_student()
    rotated = cutting.rotate(compact, LAYOUT, IDS)
    cutting.balance(rotated, IDS)
    assert_same_logits(compact, rotated)
    assert not rotated.table.weight[LAYOUT.padding_rows].any()


@torch.no_grad()
def test_balancing_does_not_blow_up_the_weights_of_a_unit_that_never_fires():
    compact = random_student()
    for _ in range(3):
        compact.layers[1].weight[0] *= 30
        compact.layers[1].bias[0] = -1e4
        before = copy.deepcopy(compact)
        cutting.balance(compact, IDS)
        assert_same_logits(before, compact)
    assert compact.layers[2].weight.abs().max() < 1.01


@torch.no_grad()
def test_repeated_and_constant_units_are_cut_for_free():
    compact = random_student()
    first = compact.layers[0]
    first.weight[8:16], first.bias[8:16] = 2 * first.weight[:8], 2 * first.bias[:8]
    first.weight[16:], first.bias[16:] = 0, 1
    cut = cutting.cut_units(compact, IDS, (8, 24), compact.shape.squares)
    assert cut.shape.hidden == (8, 24)
    assert_same_logits(compact, cut, 0.03)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("widened_at_load", [True, False])
def test_a_quantised_score_equals_torch_whatever_its_batch(bits, widened_at_load, monkeypatch):
    monkeypatch.setattr(lowering, "_WIDE_TABLE_BYTES", 1e9 * widened_at_load)
    compact = cutting.rotate(random_student(), LAYOUT, IDS)
    compact = cutting.cut_inputs(compact, IDS, torch.ones(3, dtype=bool), compact.table.weight, bits)
    compact.round_weights()
    compact.recalibrate(0.8, -0.3)
    scores = run_lowered(compact, IDS)
    np.testing.assert_allclose(scores, compact(IDS).sigmoid().detach(), atol=1e-5)
    np.testing.assert_allclose(scores[5:6], run_lowered(compact, IDS[5:6]), atol=1e-6)


@pytest.mark.parametrize("rate", [0, 0.3, 0.9])
@pytest.mark.parametrize("fields", [(True, True, True), (False, True, False), (True, False, True)])
def test_a_shrunk_vocabulary_encodes_as_training_mapped_the_ids(rate, fields):
    table = random_parent("dlrm").table.weight.detach()
    uses = torch.bincount(IDS.flatten(), minlength=len(table))
    vocabulary = Vocabulary(SCHEMA, table, uses, torch.eye(4).repeat(3, 1, 1))
    selection = vocabulary.select(torch.tensor(fields), rate)
    np.testing.assert_array_equal(Encoder(selection.schema).encode_rows(ROWS)["ids"], selection.ids(IDS))
    assert vocabulary.size(fields, rate)[0] == selection.schema.offsets[-1]
    assert selection.schema.columns == SCHEMA.columns


def test_a_step_sums_each_rows_gradients_and_touches_no_other_row():
    table = torch.zeros(1000, 2)
    optimiser = RowOptimiser(table, frozen_rows=torch.tensor([9]))
    gradient = torch.tensor([[[3.0, 0.0], [1.0, 1.0]], [[-1.0, 2.0], [5.0, 5.0]]])
    optimiser.step(torch.tensor([[7, 500], [7, 9]]), gradient, rate=0.1)
    expected = torch.zeros(1000, 2).index_fill_(0, torch.tensor([7, 500]), -0.1)
    torch.testing.assert_close(table, expected)


@pytest.mark.parametrize(("twice", "kept"), [(5, 5), (40, 140)])
def test_ids_seen_once_get_rows_only_where_such_ids_come_back(twice, kept):
    ids = [f"once{number}" for number in range(100)] + 2 * [f"twice{number}" for number in range(twice)]
    schema = fit_schema(pl.LazyFrame({"^id$": ids}), [Column("^id$", "id")])
    assert len(schema.fields[0].vocabulary) == kept
