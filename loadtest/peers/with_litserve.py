import litserve
from handler import BATCH, PORT, Handler


class Ranker(litserve.LitAPI):
    def setup(self, device):
        handler = Handler()
        self.answer = handler.answer_single_rows if BATCH > 1 else handler.answer

    def predict(self, request):
        return self.answer(request)


if __name__ == "__main__":
    api = Ranker(max_batch_size=BATCH, batch_timeout=0.001 if BATCH > 1 else 0, api_path="/score")
    server = litserve.LitServer(api, accelerator="cpu", devices=1, fast_queue=True)
    server.run(host="127.0.0.1", port=PORT, log_level="error", generate_client_file=False, access_log=False)
