"""Each route of one worker, one request at a time, with the compressed model of a simulated log."""

import http.client
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

import msgspec

from bench.processes import COMMAND, timed
from secateur.simulator import CONTEXT, FEATURES, ITEM, Simulator, World
from secateur_core.settings import load_settings
from secateur_service.process import free_port, running_service

PAGES = ("/v1/models", "/v2/models/default", "/livez", "/readyz", "/metrics", "/docs.json", "/")
_REPEATS = 200


def measure(folder: Path, large: bool) -> Iterator[tuple[str, str]]:
    simulator = Simulator(World(seed=8))
    simulator.log(60_000).write_csv(folder / "log.csv")
    timed(COMMAND, "compress", "log.csv", "--label", "click", "--budget", "1%", folder=folder)
    count = 1_000 if large else 1
    rows = simulator.requests(1, count).select(FEATURES)
    types = {"String": "BYTES", "Float64": "FP64"}
    tensors = [
        {
            "name": name,
            "datatype": types.get(str(rows[name].dtype), "INT64"),
            "shape": [count],
            "data": values,
        }
        for name, values in rows.to_dict(as_series=False).items()
    ]
    bodies = {
        "/v1/predict": {"rows": rows.to_dicts()},
        "/v1/rank": {
            "context": rows.select(CONTEXT).row(0, named=True),
            "items": rows.select(ITEM).to_dict(as_series=False),
        },
        "/v1/feedback": {"request_id": "1", "shown": list(range(count)), "clicked": [0]},
        "/v2/models/default/infer": {"inputs": tensors},
    }
    settings = load_settings(home=str(folder / ".secateur"), serve={"port": free_port(), "workers": 1})
    with (
        running_service(settings),
        closing(http.client.HTTPConnection("127.0.0.1", settings.serve.port)) as line,
    ):

        def once(method: str, path: str, body: bytes | None) -> float:
            started = time.perf_counter()
            line.request(method, path, body)
            response = line.getresponse()
            answer = response.read()
            assert response.status == 200, answer
            return time.perf_counter() - started

        for path in (*bodies, *PAGES):
            method, body = ("POST", msgspec.json.encode(bodies[path])) if path in bodies else ("GET", None)
            seconds = median(once(method, path, body) for _ in range(_REPEATS))
            yield f"`{method} {path}`", f"{1000 * seconds:.2f} ms"
