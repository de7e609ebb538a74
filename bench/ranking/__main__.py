"""python -m bench.ranking DATA: print a Markdown table for each case."""

import argparse
import logging
from pathlib import Path
from statistics import median

from bench.ranking.build import OURS, PARENT, PEERS, Built, build
from bench.ranking.cases import CASES
from bench.ranking.measure import BATCHES, measure_all

Figures = dict[str, dict[str, float]]


def report(name: str, runs: list[tuple[Built, Figures]]) -> None:
    def gain(figures: Figures, model: str, *keys: str) -> float:
        return sum(figures[PARENT][key] for key in keys) / sum(figures[model][key] for key in keys)

    print(f"\n### {name}\n")
    print(
        "| Model | Gate | AUC | Log loss | µs at 1 / 256 / 4,096 rows | Faster | ONNX kB | Smaller "
        "| Vocabulary kB | Resident MB | CPU s to make |\n|" + "---|" * 11
    )
    for model in runs[0][0].models:
        made = [built.models[model] for built, _ in runs]
        middle = {key: median(figures[model][key] for _, figures in runs) for key in runs[0][1][model]}
        cells = (
            model,
            f"{sum(each.passed for each in made)}/{len(made)}",
            f"{median(each.auc for each in made):.4f}",
            f"{median(each.log_loss for each in made):.4f}",
            " / ".join(f"{middle[f'us_{rows}']:,.0f}" for rows in BATCHES),
            f"{median(gain(figures, model, 'us_256') for _, figures in runs):.1f}×",
            f"{middle['onnx'] / 1e3:,.0f}",
            f"{median(gain(figures, model, 'onnx') for _, figures in runs):.1f}×",
            f"{middle['vocabulary'] / 1e3:,.0f}",
            f"{middle['resident'] / 1e6:.0f}",
            f"{median(each.cpu_seconds for each in made):.0f}",
        )
        print(f"| {' | '.join(cells)} |")

    print("\n| By seed | Secateur | Best peer that passed | Ratio of medians |\n|---|---|---|---|")
    for axis, keys in {
        "Faster": ["us_256"],
        "Smaller": ["onnx"],
        "With vocabulary": ["onnx", "vocabulary"],
    }.items():
        ours = [gain(figures, OURS, *keys) for _, figures in runs]
        best = [
            max((gain(figures, peer, *keys) for peer in PEERS if built.models[peer].passed), default=1.0)
            for built, figures in runs
        ]
        listed = (", ".join(f"{value:.1f}×" for value in values) for values in (ours, best))
        print(f"| {axis} | {' | '.join(listed)} | {median(ours) / median(best):.1f}× |")
    pairs = (f"{built.models[PARENT].auc:.4f} / {built.logistic_auc:.4f}" for built, _ in runs)
    print(f"\nTest AUC of the parent / of logistic regression: {', '.join(pairs)}.")
    print(f"Torch-Pruning + int8: {', '.join(built.models[PEERS[2]].setting for built, _ in runs)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds frappe/, criteo/ and movietweetings/")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument(
        "--out", type=Path, default=Path("bench/results/ranking"), help="finished models are reused"
    )
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    built = {
        name: [
            build(CASES[name], seed, options.data, options.out.resolve() / f"{name}-{seed}")
            for seed in options.seeds
        ]
        for name in options.cases
    }
    for name, runs in built.items():
        folders = ({model: Path(made.folder) for model, made in run.models.items()} for run in runs)
        report(name, list(zip(runs, map(measure_all, folders), strict=True)))


if __name__ == "__main__":
    main()
