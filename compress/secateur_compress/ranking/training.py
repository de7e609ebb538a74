"""Training a dense parent."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from secateur_compress.gate import Outcomes
from secateur_compress.precision import choose_device, mixed_precision
from secateur_compress.ranking.calibration import fit_calibration
from secateur_compress.ranking.models import ARCHITECTURES
from secateur_compress.ranking.network import Layout, Network, Shape
from secateur_compress.ranking.row_optimiser import RowOptimiser
from secateur_compress.ranking.rows import Shards
from secateur_core.console import progress, say
from secateur_core.quality import auc
from secateur_core.schema import Schema
from secateur_core.settings.compression import TrainSettings

Batch = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Recipe:
    """The table's regularisers are stated in rows and epochs, not in steps, so they suit a log of any length."""

    dense_rate: float = 4e-3
    dense_decay: float = 0.3
    table_rate: float = 5e-3
    table_start: float = 5e-3
    prior_precision: float = 400.0
    """Of a Gaussian prior on each row. It outweighs a rare id's data, and not a common one's."""
    forgetting_epochs: float = 3.0
    averaging_epochs: float = 3.0
    hidden_uses: float = 0.5
    """An id used n times is hidden behind the fallback row with chance k / (k + n), which trains that row."""
    hidden_share: float = 0.002
    """And any id with this chance, so that a field with no rare ids has a trained fallback too."""
    round_rows: int = 1_000_000
    """Validation runs after each epoch, or after this many rows if that comes first."""
    least_gain: float = 1e-4
    patience: int = 3


def train_network(
    schema: Schema,
    shards: Shards,
    valid_ids: np.ndarray,
    valid: Outcomes,
    settings: TrainSettings,
    recipe: Recipe = Recipe(),  # noqa: B008
) -> Network:
    """Return the calibrated running average of the weights from the round that validated best."""
    device = choose_device(settings.device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(settings.seed)
        trainer = _Trainer(schema, shards, settings, recipe, device)
        best, best_auc, idle = trainer.average, -math.inf, 0
        while trainer.epochs < settings.max_epochs and idle < recipe.patience:
            trainer.train_round()
            with mixed_precision(device):
                found = auc(valid.labels, trainer.average.predict(valid_ids), valid.weights)
            say(f"Epoch {trainer.epochs:.1f}: validation AUC {found:.4f}")
            idle = 0 if found > best_auc + recipe.least_gain else idle + 1
            if found > best_auc:
                best, best_auc = copy.deepcopy(trainer.average), found
    best = best.cpu().eval()
    best.calibration.copy_(
        torch.tensor(fit_calibration(best.predict(valid_ids), valid.labels, valid.weights))
    )
    return best


class _Trainer:
    def __init__(
        self, schema: Schema, shards: Shards, settings: TrainSettings, recipe: Recipe, device: torch.device
    ) -> None:
        self._shards, self._recipe, self._device = shards, recipe, device
        self._layout = layout = Layout.of(schema)
        widths = tuple(field.width for field in schema.fields)
        shape = Shape(settings.arch, widths, schema.offsets[-1], settings.dimension, settings.hidden)
        network = ARCHITECTURES[settings.arch](shape)
        with torch.no_grad():
            network.table.weight.normal_(0, recipe.table_start).index_fill_(0, layout.padding_rows, 0)
            network.mlp.head.weight.mul_(0.1)
            network.mlp.head.bias.fill_(math.log(shards.click_rate / (1 - shards.click_rate)))
        self._network = network.to(device)
        self.average: Network = copy.deepcopy(network)
        self._table = RowOptimiser(network.table.weight, layout.padding_rows)
        dense = [weight for weight in network.parameters() if weight is not network.table.weight]
        self._dense = torch.optim.AdamW(dense, recipe.dense_rate, weight_decay=recipe.dense_decay, fused=True)

        self._batch = min(shards.rows, int(np.clip(2 ** round(math.log2(shards.rows / 100)), 64, 4096)))
        uses = np.maximum(shards.counts, 1)
        self._prior = torch.tensor(
            recipe.prior_precision / uses / self._batch, dtype=torch.float32, device=device
        )
        # Work on the whole table comes the more rarely the larger it is, so a step's share does not grow.
        self._sweep_steps = 4 * math.ceil(shape.rows / (self._batch * sum(widths)))
        self._batches = self._endless_batches(np.random.default_rng(settings.seed))
        self._steps = 0

    @property
    def epochs(self) -> float:
        return self._steps / (self._shards.rows // self._batch)

    def _endless_batches(self, random: np.random.Generator) -> Iterator[Batch]:
        recipe, layout = self._recipe, self._layout
        chance = recipe.hidden_share + recipe.hidden_uses / (recipe.hidden_uses + self._shards.counts)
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
                    )
                    ids, labels, weights = (torch.from_numpy(part).to(self._device) for part in parts)
                    yield ids, labels, weights

    def train_round(self) -> None:
        steps = min(self._shards.rows, self._recipe.round_rows) // self._batch
        self._network.train()
        with progress("Training", steps) as advance:
            for batch in islice(self._batches, steps):
                self._step(*batch)
                self._steps += 1
                if self._steps % self._sweep_steps == 0:
                    self._sweep()
                advance(1)

    def _step(self, ids: Tensor, labels: Tensor, weights: Tensor) -> None:
        slots = self._table.gather(ids)
        with mixed_precision(self._device):
            logits = self._network.logits(slots)
        self._dense.zero_grad()
        binary_cross_entropy_with_logits(logits.float(), labels, weights).backward()
        self._dense.step()
        assert slots.grad is not None
        # Each use of a row carries an equal part of its prior, so an epoch applies the whole of it.
        gradient = slots.grad.addcmul_(slots.detach(), self._prior.take(ids.long())[..., None])
        self._table.step(
            ids, gradient, self._recipe.table_rate * min(1, (self._batch / 1024) ** 0.5)
        )

    def _sweep(self) -> None:
        """Decay the table, and move the average towards the weights."""
        epochs = self._sweep_steps * self._batch / self._shards.rows
        self._table.table.mul_(math.exp(-epochs / self._recipe.forgetting_epochs))
        share = min(1.0, max(epochs / self._recipe.averaging_epochs, 3 * self._sweep_steps / self._steps))
        for mean, latest in zip(
            self.average.state_dict().values(), self._network.state_dict().values(), strict=True
        ):
            if mean.is_floating_point():
                mean.lerp_(latest, share)
