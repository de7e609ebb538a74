import bentoml
from handler import BATCH, Handler

QUIET = {"workers": 1, "logging": {"access": {"enabled": False}}, "metrics": {"enabled": False}}

if BATCH > 1:

    @bentoml.service(**QUIET)
    class Ranker:
        def __init__(self):
            self.handler = Handler()

        @bentoml.api(batchable=True, max_batch_size=BATCH)
        async def score(self, rows: list[dict]) -> list[float]:
            return self.handler.score_rows(rows).tolist()

else:

    @bentoml.service(**QUIET)
    class Ranker:
        def __init__(self):
            self.handler = Handler()

        @bentoml.api
        async def score(self, body: dict, /) -> dict:
            return self.handler.answer(body)
