"""Mixed rows, the teachers' shares, and the compiled steps that learn from them."""

import copy
import threading
import time

import numpy as np
import polars as pl
import pytest
import torch
from scipy.special import expit

from secateur_compress.learning.network import Layout, Shape
from secateur_compress.parents.parent import MADE_UP_ID
from secateur_compress.recipes.compact.descent import Examples, Moments, descend
from secateur_compress.recipes.compact.distillation import dense_weights, flattened
from secateur_compress.recipes.compact.form import Compact
from secateur_compress.teaching.mixing import Mixer
from secateur_compress.teaching.teachers import choose_shares
from secateur_core.console import progress
from secateur_core.features.schema import Column, Field, Schema
from secateur_core.logs.raw import raw_name
from secateur_core.logs.splits import LOGGED
from secateur_core.quality.outcomes import Outcomes
from secateur_core.threads import side_by_side
from tests.ranking.test_networks import IDS, LAYOUT, SCHEMA


@pytest.mark.parametrize(("hidden", "squares", "bits"), [((8,), 0, 8), ((8, 5), 3, 4), ((6, 7, 4), 2, 8)])
def test_a_compiled_step_has_the_gradients_that_torch_finds(hidden, squares, bits):
    torch.manual_seed(0)
    student = Compact(
        Shape("compact", (1, 3, 1), SCHEMA.offsets[-1], 4, hidden, squares, bits, int(bits == 4))
    )
    for weight in student.parameters():
        weight.data.normal_(0, 0.4)
    student.table.weight.data[LAYOUT.padding_rows] = 0
    targets, weights, twin = torch.rand(len(IDS)), torch.rand(len(IDS)), copy.deepcopy(student)
    (2 * torch.nn.functional.binary_cross_entropy_with_logits(twin(IDS) / 2, targets, weights)).backward()

    model = flattened(student, Layout.of(SCHEMA))
    moments = Moments(
        np.zeros_like(model.dense), np.zeros_like(model.dense), np.zeros((len(model.table), 2), "f")
    )
    examples = Examples(IDS.numpy(), targets.numpy(), weights.numpy(), 2.0, len(IDS))
    descend(model, moments, examples, np.zeros(1, int), np.array([[0.0, 0.01]]), 0)
    expected = torch.cat([weight.grad.flatten() for weight in dense_weights(twin)])
    np.testing.assert_allclose(10 * moments.first, expected, atol=1e-5)
    of_table = twin.table.weight.grad.index_fill(0, LAYOUT.padding_rows, 0)
    steps = 0.01 * of_table / of_table.square().mean(1, keepdim=True).sqrt().clamp(min=1e-12)
    np.testing.assert_allclose((twin.table.weight - student.table.weight).detach(), steps, atol=1e-4)


def test_mixed_rows_are_as_cold_as_new_ones_and_keep_their_raw_values():
    def rows(users):
        frame = pl.DataFrame(
            {raw_name("user"): users, "price": np.arange(len(users), dtype=float), LOGGED: 0.5}
        )
        return frame.with_columns(user=pl.col(raw_name("user")).cast(str))

    columns = Column("user", "id"), Column("price", "quantity")
    schema = Schema(columns, (Field("user", "id", tuple(map(str, range(700)))), Field("price", "bucket")))
    mixer = Mixer(rows(np.arange(700)), rows(np.arange(1000)), schema)
    every = pl.concat(mixer.chunks(20_000, np.random.default_rng(0)))
    real, mixed = every.filter(pl.col(LOGGED).is_not_null()), every.filter(pl.col(LOGGED).is_null())
    assert real.sort("price").drop(MADE_UP_ID).equals(rows(np.arange(700)))
    assert (mixed[raw_name("user")] >= 700).mean() == pytest.approx(0.3, abs=0.02)
    plain = mixed.filter(~pl.col(MADE_UP_ID))
    assert 0.95 < len(plain) / len(mixed) < 0.99
    assert (plain["user"] == plain[raw_name("user")].cast(str)).all()


@pytest.mark.parametrize(("rows", "noise", "helps"), [(50_000, 1.0, True), (50_000, 30.0, False)])
def test_a_teacher_is_listened_to_only_where_that_leaves_more_room(rows, noise, helps):
    random = np.random.default_rng(0)
    truth = random.normal(0, 1.5, rows)
    logits = truth + random.normal(0, 1, (2, rows)) * [[1.0], [noise]]
    shares = choose_shares(logits, Outcomes(random.random(rows) < expit(truth)), 0.001, rows)
    assert shares.sum() == pytest.approx(1)
    assert 0.3 < shares[1] < 0.6 if helps else shares[1] == 0


def test_when_one_thread_fails_the_other_stops_at_its_next_step():
    begun, steps = threading.Event(), []

    def work(fails):
        with progress("", 1) as advance:
            while not (fails and begun.wait()) and len(steps) < 5000:
                begun.set()
                steps.append(time.sleep(0.01))
                advance(1)
        raise KeyError

    with pytest.raises(KeyError):
        side_by_side(work, [False, True], 2)
    assert len(steps) < 5000
