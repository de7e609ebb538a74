"""python -m bench.parents DATA CACHE [ROW ...]: see docs/benchmarks/parents.md."""

import argparse
import json
import os
import secrets
import shutil
import time
from pathlib import Path

import httpx
import numpy as np
import polars as pl

from bench.parents import boosted, libraries, logs
from bench.processes import command
from secateur_compress.parents.module.problem import as_feed, export, first_look
from secateur_compress.pipeline.export import SAMPLE_ROWS, write_sample
from secateur_compress.pipeline.latency import measure, model_call, read_sample, time_interleaved
from secateur_core.home.manifest import MODEL
from secateur_core.quality.metrics import auc
from secateur_core.settings import load_settings
from secateur_service.process import free_port, running_service

TASKS = ("xdeepfm", "autoint", "deepfm", "din")
BOOSTED = {
    "lightgbm-function": ("", "--parent-function", "bench.parents.boosted:scores"),
    "lightgbm-onnx": ("", "--parent-onnx", "{cache}/lightgbm.onnx"),
    "lightgbm-column": ("-scored", "--parent-column", "score"),
}


def through_the_loop(name: str, data: Path, cache: Path, seed: int, reprune: bool) -> dict:
    """Compress with the defaults, serve the raw test rows, and re-prune a task on fresh rows."""
    home = cache / f"home-{name}"
    shutil.rmtree(home, ignore_errors=True)
    variables = {"SECATEUR_HOME": str(home), "SECATEUR_TRAIN__SEED": str(seed)}
    if name in TASKS:
        frames, variables["SECATEUR_TASK"] = libraries.frames(name), f"bench.parents.libraries:{name}"
        _export_bare(name, cache)
        words = ["--task", variables["SECATEUR_TASK"]]
    else:
        frames, (suffix, option, parent) = logs.criteo(data, 0), BOOSTED[name]
        if not (cache / "lightgbm.onnx").exists():
            boosted.write_files(frames, cache)
        train, valid, test = (cache / f"{split}{suffix}.csv" for split in ("train", "valid", "test"))
        words = [
            train,
            "--valid",
            valid,
            "--test",
            test,
            "--label",
            "label",
            "--budget",
            "0.5%",
            option,
            parent.format(cache=cache),
        ]
    started = time.perf_counter()
    child = command("compress", *words, variables=variables)
    seconds = time.perf_counter() - started
    if name == "lightgbm-onnx":
        command("rollout", "split", "v1=50", "v2=50", variables=variables)
    served = _served(home, frames[2])
    row = {"seed": seed, "child": child, "seconds": seconds, "served": served}
    if name in TASKS and reprune:
        frames[3].write_parquet(cache / f"fresh-{name}.parquet")
        command("ingest", cache / f"fresh-{name}.parquet", variables=variables)
        # An epoch of xDeepFM takes minutes, so it is pruned again on the fresh rows without training further.
        words = ["--parent", "v1"] if name == "xdeepfm" else []
        row["reprune"] = command("reprune", *words, variables=variables)["result"]
    return row


def _export_bare(name: str, cache: Path) -> None:
    """The library's model alone. The registered parent also carries the look-up of the user's indices."""
    bare, rows = first_look(getattr(libraries, name)())
    export(bare, rows, cache / f"bare-{name}")
    write_sample(as_feed(bare, rows[:SAMPLE_ROWS]), cache / f"bare-{name}")


def _served(home: Path, test: pl.DataFrame) -> dict[str, str]:
    """For each version that answered over HTTP, its rows and their AUC."""
    parts = list(test.iter_slices(20))
    settings = load_settings(home=str(home), serve={"port": free_port(), "workers": 1})
    with running_service(settings) as service, httpx.Client(base_url=service.url, trust_env=False) as client:
        answers = [
            client.post("/v1/predict", json={"unit": f"u{number}", "rows": part.drop("label").to_dicts()})
            .raise_for_status()
            .json()
            for number, part in enumerate(parts)
        ]
    rows = pl.concat(
        part.select("label", score=pl.Series(answer["scores"]), version=pl.lit(answer["version"]))
        for part, answer in zip(parts, answers, strict=True)
    )
    return {
        version: f"{len(own):,} rows, AUC {auc(own['label'].to_numpy(), own['score'].to_numpy()):.4f}"
        for (version,), own in rows.sort("version").partition_by("version", as_dict=True).items()
    }


def gains(name: str, cache: Path) -> str:
    child = cache / f"home-{name}/models/default/versions/v2"
    if name in TASKS:
        figures = measure(child, cache / f"bare-{name}")
        return f"{figures.speedup:.1f}× faster and {figures.size_ratio:.1f}× smaller than its own export"
    matrix = {"matrix": np.load(cache / "matrix.npy")}
    calls = model_call(child / MODEL, read_sample(child)), model_call(cache / "trees.onnx", matrix)
    rounds = time_interleaved(calls, 1)
    smaller = (cache / "trees.onnx").stat().st_size / (child / MODEL).stat().st_size
    faster = np.median(rounds[:, 1] / rounds[:, 0])
    return f"{faster:.1f}× faster and {smaller:.1f}× smaller than the trees alone"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds frappe/, criteo/ and movietweetings/")
    parser.add_argument(
        "cache", type=Path, help="keeps parents and finished rows; delete a row's file to rerun it"
    )
    parser.add_argument("rows", nargs="*", help=f"by default all: {', '.join([*TASKS, *BOOSTED])}")
    parser.add_argument("--no-reprune", action="store_true", help="leave out the slowest step")
    options = parser.parse_args()
    data, cache, names = options.data.resolve(), options.cache.resolve(), options.rows or [*TASKS, *BOOSTED]
    if unknown := set(names) - {*TASKS, *BOOSTED}:
        parser.error(f"There is no row {unknown.pop()}.")
    cache.mkdir(parents=True, exist_ok=True)
    os.environ |= {"BENCH_DATA": str(data), "BENCH_CACHE": str(cache)}
    for name in names:
        if not (record := cache / f"row-{name}.json").exists():
            record.write_text(
                json.dumps(
                    through_the_loop(name, data, cache, secrets.randbelow(10**6), not options.no_reprune)
                )
            )
    for name in names:
        row = json.loads((cache / f"row-{name}.json").read_text())
        child, gate = row["child"], row["child"]["gate"]
        print(
            f"\n{name}, seed {row['seed']}: {gains(name, cache)}, in {row['seconds']:.0f} s.",
            f"Reported: {child['speedup']:.1f}× faster and {child['size_ratio']:.1f}× smaller.",
            f"AUC {gate['parent']['auc']:.4f} to {gate['candidate']['auc']:.4f}. {gate['reason']}",
            *child["notes"],
            f"Served: {row['served']}",
            f"Re-pruned: {row.get('reprune', 'not run')}",
            sep="\n  ",
        )


if __name__ == "__main__":
    main()
