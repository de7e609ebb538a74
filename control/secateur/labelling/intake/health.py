"""Errors and latency need no label, so they count as soon as they are in the store."""

import numpy as np
import polars as pl

from secateur.labelling.catalogue import Catalogue
from secateur.labelling.checkpoint import Health
from secateur.labelling.impressions import unit_of
from secateur.labelling.labelled import hash_units
from secateur.labelling.unit_weights import unit_weights
from secateur.monitoring.tally import GROUPS


def count_health(health: Health, requests: pl.DataFrame, catalogue: Catalogue, ceiling_ms: float) -> None:
    arms = requests.select("revision", "assigned", "unit", "request_id", "error", "latency")
    for (revision, arm), rows in sorted(arms.partition_by("revision", "assigned", as_dict=True).items()):
        rollout = catalogue.revision(revision)
        if rollout.salt_revision > health.salt_revision:
            health.salt_revision, health.arms = rollout.salt_revision, {}
        if rollout.salt_revision == health.salt_revision and len(rollout.arms) > 1:
            hashes = hash_units(unit_of(rows)).to_numpy()
            groups, weights = (hashes % GROUPS).astype(np.intp), unit_weights(hashes)
            failed, slow = rows["error"].is_not_null(), rows["latency"] > ceiling_ms / 1000
            counts = [
                np.bincount(groups, weights * kind, GROUPS)
                for kind in (1, failed.to_numpy(), slow.to_numpy())
            ]
            health.arms[arm] = np.add(health.arms.get(arm, 0.0), counts).tolist()
