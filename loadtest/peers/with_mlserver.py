"""A custom endpoint, which spares MLServer the validation of tensors."""

import asyncio
import socket

import msgspec
import uvloop
from fastapi import Request, Response
from handler import PORT, Handler
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.handlers import custom_handler


class Ranker(MLModel):
    async def load(self):
        self.handler = Handler()
        return True

    @custom_handler(rest_path="/score")
    async def score(self, request: Request) -> Response:
        answer = self.handler.answer(msgspec.json.decode(await request.body()))
        return Response(msgspec.json.encode(answer), media_type="application/json")


async def main():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        grpc_port = probe.getsockname()[1]
    settings = Settings(
        host="127.0.0.1",
        http_port=PORT,
        grpc_port=grpc_port,
        parallel_workers=0,
        debug=False,
        metrics_endpoint=None,
        gzip_enabled=False,
    )
    await MLServer(settings).start([ModelSettings(name="ranker", implementation=Ranker)])


if __name__ == "__main__":
    uvloop.install()
    asyncio.run(main())
