"""Other people's tools against a real service: tritonclient, kserve, Schemathesis and Locust."""

import json
import subprocess
import tempfile

import numpy as np

from loadtest.environments import HERE, python_of
from secateur_core.features.scorer import Scorer
from secateur_core.home.registry import Registry
from secateur_core.home.rollout import RolloutLog
from secateur_core.home.store import Store
from tests.support.models import register_ranker, register_tensor_model
from tests.support.servers import metric, service

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def _cases(home: str) -> list[dict[str, object]]:
    ranker, pictures = Registry(Store(home)), Registry(Store(home), "pictures")
    weight, images = np.arange(12).reshape(4, 3) / 10, np.arange(8).reshape(2, 4) / 4
    RolloutLog(ranker).adopt_first(register_ranker(ranker).version)
    RolloutLog(pictures).adopt_first(register_tensor_model(pictures, weight).version)
    columns = {"user": ["u1", "u2", "né"], "item": ["42", "7", ""], "price": [9.5, 0.5, 30.0]}
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    scores = Scorer.from_registry(ranker, "v1").score_rows(rows).tolist()
    logits = (images @ weight).tolist()
    return [
        {"model": "default", "inputs": columns, "output": "score", "expected": scores},
        {"model": "pictures", "inputs": {"image": images.tolist()}, "output": "logits", "expected": logits},
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        cases = json.dumps(_cases(home)).encode()
        with service(home) as running:
            url, tools = running.url, python_of("tools").parent
            for name in ("triton", "kserve"):
                subprocess.run(
                    [python_of(name), HERE / "clients" / f"with_{name}.py", url], input=cases, check=True
                )
            fuzz = ["run", f"{url}/docs.json", f"--checks={CHECKS}", "--max-examples=100", "--seed=0"]
            subprocess.run([tools / "schemathesis", *fuzz], cwd=home, check=True)
            swarm = [
                "-f",
                HERE / "locustfile.py",
                "--headless",
                "--only-summary",
                "-u20",
                "-r20",
                "-t5s",
                "-H",
                url,
            ]
            subprocess.run([tools / "locust", *swarm], check=True)
            assert not any(metric(url, "secateur_refusals_total", status=status) for status in ("500", "503"))


if __name__ == "__main__":
    main()
