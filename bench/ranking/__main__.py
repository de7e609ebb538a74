"""python -m bench.ranking DATA: print a Markdown table for each case."""

import argparse
import logging
import secrets
from pathlib import Path
from statistics import median

from bench.ranking.build import OURS, PARENT, PEERS, Built, build
from bench.ranking.cases import CASES
from bench.ranking.measure import BATCHES, measure_all

Figures = dict[str, dict[str, float]]

AXES = {"Faster": ["us_256"], "Smaller": ["onnx"], "With vocabulary": ["onnx", "vocabulary"]}


def gain(figures: Figures, model: str, *keys: str) -> float:
    return sum(figures[PARENT][key] for key in keys) / sum(figures[model][key] for key in keys)


def report_seeds(seeds: list[int], runs: list[tuple[Built, Figures]]) -> None:
    print(
        "| Seed | Gate | Parent's AUC | Child's AUC | Loss at most | Faster | Smaller | With vocabulary "
        "| Seconds |"
    )
    print("|---" * 9 + "|")
    rows = []
    for built, figures in runs:
        ours, gains = built.models[OURS], (gain(figures, OURS, *keys) for keys in AXES.values())
        rows.append((built.models[PARENT].auc, ours.auc, ours.upper_bound, *gains, ours.seconds))
    heads = [
        f"{seed} | {'passed' if built.models[OURS].passed else 'failed'}"
        for seed, (built, _) in zip(seeds, runs, strict=True)
    ]
    for head, row in zip([*heads, "Median |"], [*rows, map(median, zip(*rows, strict=True))], strict=True):
        print("| {} | {:.4f} | {:.4f} | {:.3%} | {:.1f}× | {:.1f}× | {:.1f}× | {:.0f} |".format(head, *row))
    changes = [child / parent - 1 for parent, child, *_ in rows]
    print(f"\nChange in AUC: median {median(changes):+.3%}, worst {min(changes):+.3%}.\n")


def report_peers(runs: list[tuple[Built, Figures]]) -> None:
    print(
        "| Model | Gate | AUC | Log loss | µs at 1 / 256 / 4,096 rows | Faster | ONNX kB | Smaller "
        "| Vocabulary kB | Resident MB | Seconds to make |\n|" + "---|" * 11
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
            f"{median(each.seconds for each in made):.0f}",
        )
        print(f"| {' | '.join(cells)} |")

    print("\n| By seed | Secateur | Best peer that passed | Ratio of medians |\n|---|---|---|---|")
    for axis, keys in AXES.items():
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
    parser.add_argument("--seeds", type=int, default=5, help="how many to draw at random for each case")
    parser.add_argument(
        "--peers", type=int, default=3, help="on how many of them to run the peers and controls"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("bench/results/ranking"), help="seeds and finished models are reused"
    )
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    out, data = options.out.resolve(), options.data.resolve()
    seeds = {name: drawn_seeds(out / f"{name}.seeds", options.seeds) for name in options.cases}
    built = {
        name: [
            build(CASES[name], seed, data, out / f"{name}-{seed}", turn < options.peers)
            for turn, seed in enumerate(drawn)
        ]
        for name, drawn in seeds.items()
    }
    for name, models in built.items():
        runs = [
            (run, measure_all({model: Path(made.folder) for model, made in run.models.items()}))
            for run in models
        ]
        print(f"\n### {name}\n")
        report_seeds(seeds[name], runs)
        if options.peers:
            report_peers(runs[: options.peers])


def drawn_seeds(record: Path, count: int) -> list[int]:
    """A seed that was once drawn stays, so that a run cannot be repeated until it looks good."""
    seeds = list(map(int, record.read_text().split())) if record.exists() else []
    seeds += [secrets.randbelow(10**6) for _ in range(count - len(seeds))]
    record.parent.mkdir(parents=True, exist_ok=True)
    record.write_text(" ".join(map(str, seeds)))
    return seeds[:count]


if __name__ == "__main__":
    main()
