"""An HTTP service: several uvicorn workers on one engine. Needs the `service` extra.

    python examples/async_service.py --workers 4
    curl localhost:8000/score -d 'Stack the cups.'

It refuses what it can't answer in time, and has /health and /metrics. Its workers import no torch.
"""

import argparse
import contextlib
import math
import os
import ssl
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import prometheus_client
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import prefetch
from prefetch.prometheus import Collector

LABELS = {"model": "scorer"}
DEADLINE = 1.0  # seconds for a request
HUNG_AFTER = float(os.environ.get("HUNG_AFTER", 5))  # seconds in one pass


async def score(request: Request) -> Response:
    try:
        text = (await request.body()).decode()
        scores = await request.state.engine.ainfer(text, timeout=DEADLINE)
    except (UnicodeDecodeError, prefetch.InputError, prefetch.ModelError) as error:
        return JSONResponse({"error": str(error)}, 400)
    except prefetch.OverloadedError as error:
        return try_again_in(error.retry_after)
    except (TimeoutError, prefetch.BrokenError):  # A pass has hung, or the engine is out of reach.
        return try_again_in(1)
    return JSONResponse({"label": int(scores.argmax())})


def try_again_in(seconds: float) -> Response:
    return JSONResponse({"error": "try again later"}, 503, {"Retry-After": str(math.ceil(seconds))})


# These two ask the engine, which may take up to 2 s. Starlette runs plain functions on threads.


def health(request: Request) -> Response:
    trouble = None
    running_for = request.state.registry.get_sample_value("prefetch_running_seconds", LABELS)
    if running_for is None:
        trouble = "the engine does not answer"
    elif running_for > HUNG_AFTER:
        trouble = "a pass has hung"
    return JSONResponse({"trouble": trouble, "worker": os.getpid()}, 503 if trouble else 200)


def metrics(request: Request) -> Response:
    text = prometheus_client.generate_latest(request.state.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


@contextlib.asynccontextmanager
async def lifespan(_: Starlette) -> AsyncIterator[dict[str, Any]]:
    certificate = os.environ.get("ENGINE_CERTIFICATE")
    tls = ssl.create_default_context(cafile=certificate) if certificate else None
    async with prefetch.connect(os.environ["ENGINE_ADDRESS"], ssl=tls, wait=60) as engine:
        registry = prometheus_client.CollectorRegistry()
        registry.register(Collector(engine, labels=LABELS))
        yield {"engine": engine, "registry": registry}


app = Starlette(
    routes=[
        Route("/score", score, methods=["POST"]),
        Route("/health", health),
        Route("/metrics", metrics),
    ],
    lifespan=lifespan,
)


def scorer() -> tuple[Any, str]:
    """Returns an untrained classifier of texts, whose tokens are their bytes, and an example."""
    import torch

    class Scorer(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding, self.head = torch.nn.EmbeddingBag(256, 64), torch.nn.Linear(64, 5)

        def forward(self, texts: list[str]) -> torch.Tensor:
            device, tokens = self.head.weight.device, [text.encode()[:1024] for text in texts]
            ids = torch.tensor(list(b"".join(tokens)), dtype=torch.int64, device=device)
            starts = torch.tensor([0, *map(len, tokens[:-1])], device=device).cumsum(0)
            return self.head(self.embedding(ids, starts))

    return Scorer(), "An example."


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--engine", metavar="ADDRESS", help="use one that `prefetch serve` runs")
    parser.add_argument("--cert", default="", help="its certificate, if it is on another machine")
    given = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if (address := given.engine) is None:
            model, example = scorer()
            engine = prefetch.Engine(model, example=example, isolate=True)
            stack.callback(engine.close, timeout=5)
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            address = engine.serve(Path(folder, "engine")).address
        os.environ.update(ENGINE_ADDRESS=address, ENGINE_CERTIFICATE=given.cert)
        uvicorn.run("async_service:app", port=given.port, workers=given.workers, access_log=False)


if __name__ == "__main__":
    main()
