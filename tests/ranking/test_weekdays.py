import polars as pl
import pytest

from secateur.simulator import DAY, Simulator, World
from secateur_compress.learning.weekdays import without_chance_weekdays
from secateur_core.features.schema import Column, Field, Schema
from secateur_core.logs.splits import LABEL, WEIGHT

SCHEMA = Schema((Column("timestamp", "time"),), (Field("timestamp", "hour"), Field("timestamp", "weekday")))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("world", "kept"),
    [({}, True), ({"day_shock": 0.5}, False), ({"day_shock": 0.3, "weekly_cycle": 0.6}, True)],
)
def test_the_weekday_goes_only_where_shocks_could_pass_for_it(seed, world, kept):
    log = Simulator(World(seed=seed, **world), lambda: 100 * DAY).log(40_000, over=70 * DAY)
    rows = log.lazy().with_columns(pl.col("click").alias(LABEL), pl.lit(1.0).alias(WEIGHT))
    assert without_chance_weekdays(SCHEMA, rows).fields == SCHEMA.fields[: 1 + kept]
