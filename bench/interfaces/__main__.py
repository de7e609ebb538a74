"""python -m bench.interfaces [commands] [routes] [calls]: see docs/benchmarks/interfaces.md."""

import argparse

from bench.interfaces import calls, commands, routes
from secateur_core.files import scratch_folder

PARTS = {"commands": commands.measure, "routes": routes.measure, "calls": calls.measure}

parser = argparse.ArgumentParser(description="Time every command, route and Python call, small and large.")
parser.add_argument("parts", nargs="*", help=f"By default all: {', '.join(PARTS)}.")
parser.add_argument("--sizes", nargs="+", choices=("small", "large"), default=("small", "large"))
arguments = parser.parse_args()
for part in arguments.parts or PARTS:
    table: dict[str, list[str]] = {}
    for size in arguments.sizes:
        with scratch_folder() as folder:
            for name, figure in PARTS[part](folder, size == "large"):
                table.setdefault(name, []).append(figure)
    print(f"\n| {part} | {' | '.join(arguments.sizes)} |")
    print("\n".join(f"| {name} | {' | '.join(figures)} |" for name, figures in table.items()), flush=True)
