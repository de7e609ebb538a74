"""Visitors who ask for a ranking, see its best items and sometimes click one.

Columns and values come from the service's own example, so this runs against any ranker. Its feedback is made
up, and is journaled like any other: do not aim it at a home whose journal trains a real model.
"""

import os
import random
import secrets

from locust import FastHttpUser, between, task

CANDIDATES, SHOWN = 100, 10
TOKEN = os.environ.get("SECATEUR_TOKEN")


class Visitor(FastHttpUser):
    wait_time = between(0.05, 0.2)
    default_headers = {"Authorization": f"Bearer {TOKEN}"} if TOKEN else {}

    def on_start(self):
        model = os.environ.get("SECATEUR_NAME", "default")
        self.example = self.client.get(f"/v1/models/{model}").json()["examples"]["/v1/rank"]
        self.unit = secrets.token_hex(8)

    @task
    def visit(self):
        items = {name: random.choices(values, k=CANDIDATES) for name, values in self.example["items"].items()}
        response = self.client.post(
            "/v1/rank", json=self.example | {"unit": self.unit, "items": items, "top_k": SHOWN}
        )
        if response.status_code != 200:
            return
        answer = response.json()
        about = {"request_id": answer["request_id"]}
        self.client.post("/v1/feedback", json=about | {"shown": answer["order"]}, name="/v1/feedback (shown)")
        if clicked := [index for index in answer["order"] if random.random() < answer["scores"][index]]:
            self.client.post("/v1/feedback", json=about | {"clicked": clicked}, name="/v1/feedback (clicked)")
