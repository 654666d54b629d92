"""Starts an engine's actors on the cluster that this process has joined."""

import uuid
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from prefetch._data.errors import BrokenError, Fault
from prefetch._ray.channel import Actors, kill, require_cluster
from prefetch._ray.registry import Registry
from prefetch._ray.replica import Replica
from prefetch._torch.model.pickling import PickledModel

_WAITING_CALLS = 100_000  # every client keeps a call or two waiting on each actor
_DEFAULTS = {"max_restarts": -1, "max_concurrency": _WAITING_CALLS, "scheduling_strategy": "SPREAD"}


def launch(pickled: PickledModel, count: int, actor_options: dict[str, Any]) -> Actors:
    require_cluster()
    # The registry can't be restarted, so it shares the fate of the node that owns the engine.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    remote: Any = ray.remote
    # Replicas get its name: Ray warns of a handle among the arguments of an actor that restarts.
    name = f"prefetch-{uuid.uuid4().hex}"
    registry = (
        remote(Registry)
        .options(name=name, num_cpus=0, max_concurrency=_WAITING_CALLS, scheduling_strategy=here)
        .remote(pickled)
    )
    replicas: list[Any] = []
    try:
        # The channel retries calls itself, on another replica.
        kind = remote(Replica).options(**_DEFAULTS | actor_options | {"max_task_retries": 0})
        replicas.extend(kind.remote(name, index) for index in range(count))
        try:
            info = ray.get(registry.start.remote(replicas))
        except ray.exceptions.RayError as error:
            raise BrokenError(f"a replica failed to start: {error}") from None
        if isinstance(info, Fault):
            raise info.exception()
    except BaseException:
        kill([registry, *replicas])
        raise
    return Actors(registry, replicas, info)
