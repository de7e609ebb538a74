"""Latency, bytes and memory of finished models, side by side."""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from secateur_compress.pipeline.latency import model_call, read_sample, time_interleaved
from secateur_core.home.manifest import MODEL, SCHEMA

BATCHES = (1, 256, 4096)

_RESIDENT = """
import pathlib, sys, psutil
from secateur_core.features.scorer import Scorer
before = psutil.Process().memory_info().rss
scorer = Scorer.from_folder(pathlib.Path(sys.argv[1]))
scorer.score_rows(scorer.schema.example_rows(256))
print(psutil.Process().memory_info().rss - before)
"""


def measure_all(folders: Mapping[str, Path]) -> dict[str, dict[str, float]]:
    figures: dict[str, dict[str, float]] = {
        name: {
            "onnx": (folder / MODEL).stat().st_size,
            "vocabulary": (folder / SCHEMA).stat().st_size,
            "resident": int(subprocess.check_output([sys.executable, "-c", _RESIDENT, folder])),
        }
        for name, folder in folders.items()
    }
    for rows in BATCHES:
        calls = [
            model_call(
                folder / MODEL,
                {
                    name: np.resize(values, (rows, values.shape[1]))
                    for name, values in read_sample(folder).items()
                },
            )
            for folder in folders.values()
        ]
        for name, seconds in zip(folders, np.median(time_interleaved(calls, 0.7), axis=0), strict=True):
            figures[name][f"us_{rows}"] = 1e6 * seconds
    return figures
