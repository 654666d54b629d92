"""An HTTP service: several uvicorn workers on one engine. Needs the `service` extra.

    python examples/async_service.py --workers 4
    curl localhost:8000/score -d '[0.1, 0.2, 0.3, 0.4]'

It refuses what it can't answer in time, and has /health and /metrics. Its workers import no torch.
"""

import argparse
import contextlib
import os
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import anyio
import numpy as np
import prometheus_client
import uvicorn
from admission import Admission, Overloaded
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import prefetch
from prefetch.prometheus import Collector

FEATURES, MAX_BATCH = 4, 64
DEADLINE = 1.0  # seconds for a request
HUNG_AFTER = float(os.environ.get("HUNG_AFTER", 5))  # seconds in one pass, or without an answer


async def score(request: Request) -> Response:
    try:
        features = np.asarray(await request.json(), np.float32)
        scores = await request.state.admission.infer(features)
    except (ValueError, TypeError, prefetch.InputError, prefetch.ModelError) as error:
        return JSONResponse({"error": str(error)}, 400)
    except (Overloaded, prefetch.BrokenError):
        return JSONResponse({"error": "try again later"}, 503, {"Retry-After": "1"})
    except TimeoutError:
        return JSONResponse({"error": "no answer in time"}, 504)
    return JSONResponse({"label": int(scores.argmax())})


def trouble_with(admission: Admission) -> str | None:
    if time.monotonic() - admission.heard > min(HUNG_AFTER, 1):
        return "the engine does not answer"
    return "a pass has hung" if admission.stats.running_for > HUNG_AFTER else None


async def health(request: Request) -> Response:
    """It waits for nothing, so it answers whatever the engine does."""
    trouble = trouble_with(request.state.admission)
    return JSONResponse({"trouble": trouble, "worker": os.getpid()}, 503 if trouble else 200)


async def metrics(request: Request) -> Response:
    text = prometheus_client.generate_latest(request.state.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


class LastStats:
    """For the collector, so that a scrape does not hold the event loop."""

    def __init__(self, admission: Admission) -> None:
        self.admission = admission

    def stats(self) -> prefetch.Stats:
        if time.monotonic() - self.admission.heard > 1:
            raise prefetch.BrokenError("the engine does not answer")
        return self.admission.stats


@contextlib.asynccontextmanager
async def lifespan(_: Starlette) -> AsyncIterator[dict[str, Any]]:
    client = prefetch.connect(os.environ["ENGINE_ADDRESS"], wait=60)
    admission, registry = (
        Admission(client, DEADLINE, MAX_BATCH),
        prometheus_client.CollectorRegistry(),
    )
    admission.stats, admission.heard = client.stats(), time.monotonic()
    registry.register(Collector(LastStats(admission), labels={"model": "scorer"}))
    async with client, anyio.create_task_group() as tasks:
        tasks.start_soon(admission.watch)
        yield {"admission": admission, "registry": registry}
        tasks.cancel_scope.cancel()


app = Starlette(
    routes=[
        Route("/score", score, methods=["POST"]),
        Route("/health", health),
        Route("/metrics", metrics),
    ],
    lifespan=lifespan,
)


def scorer() -> tuple[Any, np.ndarray]:
    from torch import nn

    return nn.Sequential(nn.Linear(FEATURES, 256), nn.ReLU(), nn.Linear(256, 5)), np.zeros(FEATURES)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--engine", metavar="ADDRESS", help="use one that `prefetch serve` runs")
    given = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if (address := given.engine) is None:
            model, example = scorer()
            engine = prefetch.Engine(model, example=example, max_batch=MAX_BATCH, isolate=True)
            stack.callback(engine.close, timeout=5)
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            address = engine.serve(Path(folder, "engine")).address
        os.environ["ENGINE_ADDRESS"] = address
        uvicorn.run("async_service:app", port=given.port, workers=given.workers, access_log=False)


if __name__ == "__main__":
    main()
