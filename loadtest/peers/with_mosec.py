import sys

import msgspec
from handler import BATCH, PORT, Handler
from mosec import Server, Worker


class Ranker(Worker):
    def __init__(self):
        super().__init__()
        handler = Handler()
        self.answer = handler.answer_single_rows if BATCH > 1 else handler.answer

    def deserialize(self, data):
        return msgspec.json.decode(data)

    def forward(self, data):
        return self.answer(data)

    def serialize(self, data):
        return msgspec.json.encode(data)


if __name__ == "__main__":
    sys.argv[1:] = ["--address=127.0.0.1", f"--port={PORT}", "--log-level=error"]
    server = Server()
    server.append_worker(Ranker, max_batch_size=BATCH, max_wait_time=1, route="/score")
    server.run()
