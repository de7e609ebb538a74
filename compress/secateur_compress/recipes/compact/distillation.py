"""Recovery: a pruned ranker learns its parent's logits, on real rows and on rows mixed from them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from secateur_compress.learning.network import Layout, Network
from secateur_compress.learning.precision import mixed_precision
from secateur_compress.learning.row_optimiser import RowOptimiser
from secateur_compress.learning.rows import Shards
from secateur_compress.recipes.compact.form import Compact
from secateur_compress.recipes.compact.vocabulary import Selection
from secateur_core.console import progress

BATCH = 2048
TEMPERATURE = 2.0
DENSE_RATE = 6e-3
TABLE_RATE = 3e-2
TABLE_SHARE = 0.85

MOST_REAL_ROWS = 4_000_000
MOST_BYTES = 400 << 20
MIXED_ROWS = 2_000_000
MIXED_PER_REAL = 12
SWAP_CHANCE = 0.15
UNSEEN_CHANCE = 0.01

_CHUNK = 65_536


@dataclass(frozen=True)
class Lessons:
    """Rows in random order, in the parent's encoding, with its logits."""

    ids: Tensor
    logits: Tensor
    weights: Tensor

    @staticmethod
    def prepare(
        parent: Network, layout: Layout, shards: Shards, effort: float, random: np.random.Generator
    ) -> "Lessons":
        """On its own training rows a parent shows what it memorised. Mixed rows show how it generalises."""
        most = MOST_BYTES // (4 * len(layout.field_of_slot))
        real = shards.sample(min(MOST_REAL_ROWS, most * 2 // 3), random)
        mixed = int(min(effort * min(MIXED_ROWS, MIXED_PER_REAL * len(real)), most - len(real)))
        sources = random.permutation(len(real) + mixed)
        is_mixed, sources = sources >= len(real), sources % len(real)
        field_of_slot, fallbacks = (
            layout.field_of_slot.numpy(),
            layout.fallback_rows[layout.field_of_slot].numpy(),
        )
        ids, logits = real["ids"][sources], np.empty(len(sources), np.float32)
        with (
            progress("Scoring rows with the parent", len(ids)) as advance,
            mixed_precision(parent.calibration.device),
        ):
            for start in range(0, len(ids), _CHUNK):
                part = slice(start, start + _CHUNK)
                chunk = ids[part]
                draws = random.random((len(chunk), len(layout.fallback_rows)), np.float32)[:, field_of_slot]
                draws[~is_mixed[part]] = 0.5
                np.copyto(
                    chunk, real["ids"][random.integers(len(real), size=len(chunk))], where=draws < SWAP_CHANCE
                )
                unseen = (draws > 1 - UNSEEN_CHANCE) & ~np.isin(chunk, layout.padding_rows.numpy())
                np.copyto(chunk, fallbacks, where=unseen)
                logits[part] = parent.predict(chunk)
                advance(len(chunk))
        return Lessons(*map(torch.from_numpy, (ids, logits, real["weight"][sources])))


def distil(
    student: Compact,
    selection: Selection,
    lessons: Lessons,
    steps: int,
    random: np.random.Generator,
    device: torch.device,
) -> None:
    student.to(device).train()
    table = RowOptimiser(student.table.weight, Layout.of(selection.schema).padding_rows)
    dense = [weight for weight in student.parameters() if weight is not student.table.weight]
    optimiser = torch.optim.Adam(dense, betas=(0.9, 0.99), fused=True)
    dense_rate = DENSE_RATE * min(1.0, (32 / max(student.shape.hidden)) ** 0.5)
    new_rows, slots = selection.new_rows.numpy(), selection.slots.nonzero()[:, 0].numpy()
    batch = min(BATCH, len(lessons.ids))
    starts = random.integers(len(lessons.ids) - batch + 1, size=steps)
    limits = (student.lowest, student.highest) if student.quantised else None
    # A value near a rounding boundary flips for as long as it trains, so the layers get to settle last.
    table_steps = TABLE_SHARE * steps
    with progress("Distilling", steps) as advance:
        for step, start in enumerate(starts):
            rows = slice(start, start + batch)
            ids = torch.from_numpy(new_rows.take(lessons.ids[rows].numpy().take(slots, 1))).to(device)
            vectors = table.gather(ids).requires_grad_(step < table_steps)
            with mixed_precision(device):
                logits = student.logits(vectors)
            targets = (lessons.logits[rows].to(device) / TEMPERATURE).sigmoid()
            loss = binary_cross_entropy_with_logits(
                logits / TEMPERATURE, targets, lessons.weights[rows].to(device)
            )
            optimiser.zero_grad()
            loss.backward()
            pace = min((step + 1) / (0.03 * steps + 1), 1 - step / steps)
            optimiser.param_groups[0]["lr"] = dense_rate * pace
            optimiser.step()
            if vectors.grad is not None:
                table.step(ids, vectors.grad, TABLE_RATE * min(pace, 1 - step / table_steps), limits)
            advance(1)
    student.cpu().eval()
