"""Training a dense parent."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from secateur_compress.gate.exams import HeldOut
from secateur_compress.learning.network import Layout, Network, Shape
from secateur_compress.learning.precision import choose_device, mixed_precision, seeded
from secateur_compress.learning.row_optimiser import RowOptimiser
from secateur_compress.learning.rows import Shards
from secateur_compress.parents.built_in import first_order
from secateur_compress.parents.built_in.models import ARCHITECTURES, DeepFM, Dense, Dropout
from secateur_core.console import progress, say
from secateur_core.features.encoder import Encoder
from secateur_core.features.schema import IDS, Schema
from secateur_core.quality.levels import fit_calibration, position_offsets
from secateur_core.quality.metrics import expected_auc
from secateur_core.settings.compression import TrainSettings
from secateur_core.threads import is_worker

Batch = tuple[Tensor, ...]
"""Ids, labels, weights, and what each row's position adds to its logit."""

_TABLE_START = 5e-3


@dataclass(frozen=True)
class Regimen:
    """The table's regularisers are stated in uses of a row, so they suit a log of any length."""

    dense_rate: float = 4e-3
    dense_decay: float = 0.3
    table_rate: float = 2e-3
    prior_precision: float = 3000.0
    """Of a Gaussian prior on each row. It outweighs a rare id's data, and not a common one's."""
    averaging_epochs: float = 3.0
    hidden_uses: float = 2.0
    """An id used n times is hidden behind the fallback row with chance k / (k + n), which trains that row."""
    hidden_share: float = 0.002
    """And any id with this chance, so that a field with no rare ids has a trained fallback too."""
    round_rows: int = 1_000_000
    """Validation runs after each epoch, or after this many rows if that comes first."""
    least_gain: float = 1e-4
    patience: int = 4
    doubts_weekdays: bool = False
    """Whether the weekday is read only if its effect stands out from how all days differ."""
    position_bias: tuple[float, ...] = ()
    most_slots: float = math.inf
    """Training ends after the round in which it has seen this many values, counting at least 10 for a row."""


def new_network(schema: Schema, click_rate: float, settings: TrainSettings) -> Dense:
    widths = tuple(field.width for field in schema.fields)
    shape = Shape(settings.arch, widths, schema.offsets[-1], settings.dimension, settings.hidden)
    with seeded(settings.seed), torch.no_grad():
        network = ARCHITECTURES[settings.arch](shape)
        network.table.weight.normal_(0, _TABLE_START).index_fill_(0, Layout.of(schema).padding_rows, 0)
        network.mlp.head.weight.mul_(0.1)
        network.mlp.head.bias.fill_(math.log(click_rate / (1 - click_rate)))
    return network


def train_dense(
    network: Network,
    schema: Schema,
    shards: Shards,
    valid: HeldOut,
    settings: TrainSettings,
    regimen: Regimen,
) -> Network:
    if not regimen.position_bias:
        valid = replace(valid, outcomes=replace(valid.outcomes, positions=None))
    network = train_network(network, schema, shards, valid, settings, regimen)
    if isinstance(network, DeepFM):
        records = shards.sample(first_order.MOST_ROWS, np.random.default_rng(settings.seed))
        valid_ids = Encoder(schema).encode_frame(valid.frame)[IDS]
        offsets = position_offsets(records["position"], regimen.position_bias)
        first_order.blend_first_order(network, Layout.of(schema), records, offsets, valid_ids, valid.outcomes)
    return network


def train_network(
    network: Network,
    schema: Schema,
    shards: Shards,
    valid: HeldOut,
    settings: TrainSettings,
    regimen: Regimen = Regimen(),
) -> Network:
    """Return the calibrated running average of the weights from the round that validated best.

    Labels may be probabilities.
    """
    device, ids = choose_device(settings.device), Encoder(schema).encode_frame(valid.frame)[IDS]
    labels, weights = valid.outcomes.labels, valid.outcomes.weights
    most_epochs = min(settings.max_epochs, regimen.most_slots / max(ids.shape[1], 10) / shards.rows)
    trainer = _Trainer(network.to(device), Layout.of(schema), shards, regimen, settings.seed)
    best, best_auc, idle = trainer.average, -math.inf, 0
    while trainer.epochs < most_epochs and idle < regimen.patience:
        trainer.train_round()
        with mixed_precision(device):
            logits = trainer.average.predict(ids)
        by_position = valid.outcomes.positions is not None
        found = (
            valid.outcomes.estimate(logits, "auc").value
            if by_position
            else expected_auc(labels, logits, weights)
        )
        if not is_worker():
            say(f"Epoch {trainer.epochs:.1f}: validation AUC {found:.4f}")
        idle = 0 if found > best_auc + regimen.least_gain else idle + 1
        if found > best_auc:
            best, best_auc = copy.deepcopy(trainer.average), found
    best = best.cpu().eval()
    best.recalibrate(*fit_calibration(best.predict(ids), labels, weights))
    return best


class _Trainer:
    def __init__(self, network: Network, layout: Layout, shards: Shards, regimen: Regimen, seed: int) -> None:
        self._network, self._layout, self._shards, self._regimen = network, layout, shards, regimen
        self._device = device = network.calibration.device
        self.average: Network = copy.deepcopy(network)
        generator = torch.Generator(device).manual_seed(seed)
        for module in network.modules():
            if isinstance(module, Dropout):
                module.generator = generator
        self._table = RowOptimiser(network.table.weight, layout.padding_rows)
        dense = [weight for weight in network.parameters() if weight is not network.table.weight]
        self._dense = torch.optim.AdamW(
            dense, regimen.dense_rate, weight_decay=regimen.dense_decay, fused=True
        )

        self._batch = min(shards.rows, int(np.clip(2 ** round(math.log2(shards.rows / 100)), 64, 4096)))
        uses = np.maximum(shards.counts, 1)
        self._prior = torch.tensor(
            regimen.prior_precision / uses / self._batch, dtype=torch.float32, device=device
        )
        # Work on the whole table comes the more rarely the larger it is, so a step's share does not grow.
        self._sweep_steps = 4 * math.ceil(network.shape.rows / (self._batch * len(layout.field_of_slot)))
        self._batches = self._endless_batches(np.random.default_rng(seed))
        self._steps = 0

    @property
    def epochs(self) -> float:
        return self._steps / (self._shards.rows // self._batch)

    def _endless_batches(self, random: np.random.Generator) -> Iterator[Batch]:
        regimen, layout = self._regimen, self._layout
        chance = regimen.hidden_share + regimen.hidden_uses / (regimen.hidden_uses + self._shards.counts)
        chance[layout.padding_rows.numpy()] = 0
        fallbacks = layout.fallback_rows[layout.field_of_slot].int().numpy()
        while True:
            for shard in self._shards.shuffled(random):
                for start in range(0, len(shard) - self._batch + 1, self._batch):
                    batch = shard[start : start + self._batch]
                    hidden = random.random(batch["ids"].shape, np.float32) < chance.take(batch["ids"])
                    parts = (
                        np.where(hidden, fallbacks, batch["ids"]),
                        batch["label"].copy(),
                        batch["weight"].copy(),
                        position_offsets(batch["position"], regimen.position_bias),
                    )
                    yield tuple(torch.from_numpy(part).to(self._device) for part in parts)

    @torch.enable_grad()
    def train_round(self) -> None:
        steps = min(self._shards.rows, self._regimen.round_rows) // self._batch
        self._network.train()
        with progress("Training", steps) as advance:
            for batch in islice(self._batches, steps):
                self._step(*batch)
                self._steps += 1
                if self._steps % self._sweep_steps == 0:
                    self._sweep()
                advance(1)

    def _step(self, ids: Tensor, labels: Tensor, weights: Tensor, offsets: Tensor) -> None:
        slots = self._table.gather(ids)
        with mixed_precision(self._device):
            logits = self._network.logits(slots)
        self._dense.zero_grad()
        binary_cross_entropy_with_logits(logits.float() + offsets, labels, weights).backward()
        self._dense.step()
        assert slots.grad is not None
        # Each use of a row carries an equal part of its prior, so an epoch applies the whole of it.
        gradient = slots.grad.addcmul_(slots.detach(), self._prior.take(ids.long())[..., None])
        self._table.step(ids, gradient, self._regimen.table_rate * min(1, (self._batch / 1024) ** 0.5))

    def _sweep(self) -> None:
        """Move the average towards the weights."""
        epochs = self._sweep_steps * self._batch / self._shards.rows
        share = min(1.0, max(epochs / self._regimen.averaging_epochs, 3 * self._sweep_steps / self._steps))
        for mean, latest in zip(
            self.average.state_dict().values(), self._network.state_dict().values(), strict=True
        ):
            if mean.is_floating_point():
                mean.lerp_(latest, share)
