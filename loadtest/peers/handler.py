"""What every peer runs: a careful hand-written encoder, and onnxruntime on one thread.

It has no validation, routing, metrics or journal. It encodes a ranking request's context once.
"""

import json
import os
from bisect import bisect_right
from itertools import repeat
from operator import itemgetter
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

PORT = int(os.environ["PEER_PORT"])
BATCH = int(os.environ["PEER_BATCH"])


class Handler:
    def __init__(self):
        folder = Path(os.environ["PEER_MODEL"])
        options = ort.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        self.session = ort.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
        self.fields, offset = [], 0
        for field in json.loads((folder / "schema.json").read_text())["fields"]:
            if field["kind"] == "id":
                words = field.get("vocabulary", [])
                table = {word or None: row for row, word in enumerate(words, offset + 1)}
                self.fields.append((field["column"], offset, table, None))
                offset += 1 + len(words)
            else:
                edges = field.get("edges", [])
                self.fields.append((field["column"], offset, None, edges))
                offset += 2 + len(edges)
        self.values_of = itemgetter(*(field[0] for field in self.fields))

    def _row(self, values, fields):
        return [
            table.get(value, offset)
            if edges is None
            else offset
            if value is None
            else offset + 1 + bisect_right(edges, value)
            for value, (_, offset, table, edges) in zip(values, fields, strict=True)
        ]

    def _column(self, values, field):
        _, offset, table, edges = field
        if edges is None:
            return np.fromiter(map(table.get, values, repeat(offset)), np.int32, len(values))
        numbers = np.array(values, float)
        return np.where(np.isnan(numbers), offset, np.searchsorted(edges, numbers, "right") + (offset + 1))

    def _run(self, ids):
        return self.session.run(None, {"ids": ids})[0].ravel()

    def score_rows(self, rows):
        if len(rows) < 24:
            return self._run(
                np.array([self._row(self.values_of(row), self.fields) for row in rows], np.int32)
            )
        ids = np.empty((len(rows), len(self.fields)), np.int32)
        for slot, values in enumerate(zip(*map(self.values_of, rows), strict=True)):
            ids[:, slot] = self._column(values, self.fields[slot])
        return self._run(ids)

    def answer(self, body):
        if body.get("rows"):
            return {"scores": self.score_rows(body["rows"]).tolist()}
        context, items = body["context"], body["items"]
        ids = np.empty((len(next(iter(items.values()))), len(self.fields)), np.int32)
        ids[:] = self._row([context.get(field[0]) for field in self.fields], self.fields)
        for slot, field in enumerate(self.fields):
            if field[0] in items:
                ids[:, slot] = self._column(items[field[0]], field)
        scores = self._run(ids)
        return {"scores": scores.tolist(), "order": (-scores).argsort()[: body["top_k"]].tolist()}

    def answer_single_rows(self, bodies):
        return [
            {"scores": [score]} for score in self.score_rows([body["rows"][0] for body in bodies]).tolist()
        ]
