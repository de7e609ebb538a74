"""What a refresh learns, and that its graph gives the learner's scores."""

import numpy as np
import onnx
import polars as pl
import pytest
from scipy.special import expit

from secateur.upkeep.refresh import vocabulary
from secateur.upkeep.refresh.graph import refreshed_graph
from secateur.upkeep.refresh.learner import TRAINED_ON, Learner
from secateur_core.features.schema import Column, Field, Schema
from secateur_core.features.scorer import Scorer
from secateur_core.logs.splits import LABEL, TIME, WEIGHT
from secateur_core.quality.metrics import auc, logits_of
from secateur_core.settings.loop import DAY, LoopSettings
from tests.support.models import linear_ranker

SETTINGS = LoopSettings(half_life="5d")
COLUMNS = (Column("user", "id"), Column("tags", "list"), Column("price", "quantity"), Column("at", "time"))
FIELDS = (
    Field("user", "id", ("0", "1", "2")),
    Field("price", "number"),
    Field("tags", "list", ("a", "b"), width=3),
    Field("price", "bucket", edges=(-0.5, 0.5)),
    Field("at", "hour"),
)


def day_of(random, day, users, logit_of, rows=2_000, trained=False):
    frame = pl.DataFrame(
        {
            "user": random.choice(list(users), rows).astype(str),
            "tags": random.choice(["", "a", "b|c", "d|a|c|e"], rows),
            "price": pl.Series(
                np.where(random.random(rows) < 0.1, np.nan, random.normal(size=rows)), nan_to_null=True
            ),
            "at": np.sort(day * DAY + random.uniform(0, DAY, rows)),
        }
    )
    labels = (random.random(rows) < expit(logit_of(frame))).astype(np.int8)
    about = {LABEL: labels, TIME: "at", WEIGHT: pl.lit(1.0), TRAINED_ON: pl.lit(trained)}
    return frame.with_columns(**about)


def by_user(frame):
    return np.sin(frame["user"].cast(int).to_numpy() * 7.0) - 1


def everything(frame):
    cheap, night = frame["price"].fill_null(0).to_numpy() < 0.5, frame["at"].to_numpy() % DAY < DAY / 3
    return by_user(frame) + cheap + night - frame["tags"].str.contains("c").to_numpy()


class Model:
    def __init__(self, fields, parent=FIELDS, table=None):
        self.schema = Schema(COLUMNS, tuple(fields))
        self.graph = linear_ranker(self.schema, np.zeros(self.schema.offsets[-1]) if table is None else table)
        self.own, self.learner = (
            Scorer(self.schema, self.graph),
            Learner.new(self.schema, Schema(COLUMNS, parent)),
        )

    def learn(self, rows):
        self.rows = rows
        return self.learner.learn(rows, self.own.score_frame(rows), SETTINGS)

    def refreshed(self):
        """Levelled on the rows that it learnt last, as the job does."""
        correction, own = self.learner.correction(), self.own.score_frame(self.rows)
        correction = correction.levelled(self.rows, own, self.learner.base_rate.expected(own))
        graph = refreshed_graph(onnx.load_from_string(self.graph), correction)
        onnx.checker.check_model(graph)
        return Scorer(correction.vocabulary.schema, graph.SerializeToString())


@pytest.mark.parametrize("seed", range(12))
def test_the_graph_of_any_choice_of_fields_gives_the_learners_scores(seed):
    random = np.random.default_rng(seed)
    fields = [FIELDS[1]] if seed == 0 else [FIELDS[index] for index in random.permutation(5)[: 1 + seed % 5]]
    model = Model(fields, table=random.normal(0, 0.3, Schema(COLUMNS, tuple(fields)).offsets[-1]))
    for day in range(3):
        model.learn(day_of(random, day, range(8), everything))
    rows, learner = day_of(random, 3, range(10), everything), model.learner
    expected = learner.ids.predict(learner.vocabulary.encode(rows), logits_of(model.own.score_frame(rows)))
    served = model.refreshed()
    # Weights that are next to nothing are left out of the graph.
    np.testing.assert_allclose(logits_of(served.score_frame(rows)), expected, atol=0.06)
    np.testing.assert_allclose(
        served.score_rows(rows.head(50).to_dicts()), served.score_frame(rows)[:50], atol=1e-6
    )
    labels = rows[LABEL].to_numpy()
    assert auc(labels, served.score_frame(rows)) > auc(labels, everything(rows)) - 0.03


def test_a_dropped_field_is_read_again_only_once_it_matters():
    random, model = np.random.default_rng(0), Model(FIELDS[:1])
    for day in range(8):
        model.learn(day_of(random, day, range(3), by_user, 5_000))
    assert [field.column for field in model.refreshed().schema.fields] == ["user"]
    for day in range(8, 12):
        model.learn(
            day_of(
                random, day, range(3), lambda rows: by_user(rows) + (rows["tags"] == "a").to_numpy(), 5_000
            )
        )
    assert [field.column for field in model.refreshed().schema.fields] == ["user", "tags"]


def test_dead_ids_are_forgotten_and_the_table_stays_bounded(monkeypatch):
    random, model, sizes = np.random.default_rng(0), Model(FIELDS[:1], FIELDS[:1]), []
    for day in range(30):
        model.learn(day_of(random, day, range(10 * day, 10 * day + 20), by_user, 500))
        sizes.append(len(model.learner.vocabulary.schema.fields[0].vocabulary))
    known = model.refreshed().schema.fields[0].vocabulary
    assert (known[:3], "50" in known, "300" in known) == (("0", "1", "2"), False, True)
    assert sizes[-1] == sizes[15] < 130
    monkeypatch.setattr(vocabulary, "MOST_ADDED_IDS", 40)
    model.learn(day_of(random, 30, range(1_000, 1_030), by_user))
    kept = model.learner.vocabulary.schema.fields[0].vocabulary
    assert (len(kept), "1029" in kept) == (43, True)


def test_a_lasting_change_of_the_base_rate_is_followed_and_one_bad_day_is_not():
    def mean_after(levels):
        random, model = np.random.default_rng(0), Model(FIELDS[:1], FIELDS[:1])
        for day, level in enumerate([*random.normal(-2, 0.3, 30), *levels]):
            model.learn(
                rows := day_of(random, day, range(3), lambda rows, level=level: np.full(len(rows), level))
            )
        return logits_of(model.refreshed().score_frame(rows)).mean()

    assert mean_after([-1] * 8) == pytest.approx(-1, abs=0.2)
    assert mean_after([-2] * 4 + [-1]) < -1.4


def test_rows_that_the_version_trained_on_are_not_counted_twice_and_teach_the_ids_that_it_dropped():
    truth = by_user(pl.DataFrame({"user": range(6)}))
    random, model = np.random.default_rng(0), Model(FIELDS[:1], FIELDS[:1], table=[-1, *truth[:3]])
    rows = day_of(random, 0, range(6), by_user, 20_000, trained=True)
    assert np.isnan(model.learn(rows)).all()
    by_id = (
        rows.with_columns(logit=logits_of(model.refreshed().score_frame(rows)))
        .group_by("user")
        .agg(pl.mean("logit"))
        .sort("user")
    )
    np.testing.assert_allclose(by_id["logit"][:3], truth[:3], atol=0.1)
    assert (by_id["logit"][:3] - truth[:3]).std() < 1e-4
    np.testing.assert_allclose(by_id["logit"][3:] + 1, truth[3:] + 1, rtol=0.3)


def test_a_change_in_how_two_fields_go_together_shows_only_in_the_up_to_date_scores():
    def crossed(frame):
        return np.where((frame["user"] == "0") == (frame["price"].fill_null(0) > 0.5), 0.0, -2.0)

    random, model = np.random.default_rng(0), Model([FIELDS[0], FIELDS[3]], (FIELDS[0], FIELDS[3]))
    for day in range(4):
        model.learn(day_of(random, day, range(2), crossed))
    rows = day_of(random, 4, range(2), crossed)
    labels, best = rows[LABEL].to_numpy(), model.learner.up_to_date(rows, model.own.score_frame(rows))
    assert (
        auc(labels, best)
        > auc(labels, crossed(rows)) - 0.02
        > auc(labels, model.refreshed().score_frame(rows))
    )


def test_a_days_shock_is_not_put_down_to_its_weekday():
    fields = (FIELDS[0], Field("at", "weekday"))
    random, model = np.random.default_rng(0), Model(fields, fields)
    for day in range(14):
        model.learn(day_of(random, day, range(3), lambda rows, day=day: by_user(rows) + 1.5 * (day == 10)))
    served = model.refreshed()
    means = [served.score_frame(day_of(random, day, range(3), by_user)).mean() for day in range(14, 21)]
    assert max(means) < 1.05 * min(means)
