"""Replicas on a Ray cluster. Needs the `ray` extra."""

import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any

try:
    importlib.import_module("ray")
except ImportError as _error:
    raise ImportError(
        "prefetch.ray needs Ray, which comes with the extra 'ray': pip install \".[ray]\" in a "
        "clone of torch-prefetch"
    ) from _error

import msgspec

import prefetch
from prefetch._api.client import Client
from prefetch._api.engine import BaseEngine
from prefetch._api.updates import Owner
from prefetch._data import validate
from prefetch._data.options import Options
from prefetch._ray.channel import RayChannel
from prefetch._ray.replica import launch

__all__ = ["Engine"]


class Engine(BaseEngine):
    """The calls of `prefetch.Engine`, on replicas spread over the Ray cluster that you have joined.

    Args:
        model: As for `prefetch.Engine`. It is sent with cloudpickle.
        replicas: How many Ray actors run it, each with an inference thread and a cache of its own.
        actor_options: Ray's options for each, such as `{"num_gpus": 1}`.
        engine_options: Those of `prefetch.Engine`, for each replica.
    """

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        *,
        replicas: int = 1,
        actor_options: Mapping[str, Any] | None = None,
        **engine_options: Any,
    ) -> None:
        given = dict(prefetch.Engine.__init__.__kwdefaults__ or {})
        if unknown := engine_options.keys() - given.keys():
            raise TypeError(f"Engine() got unexpected keyword arguments: {sorted(unknown)}")
        given |= engine_options | {"isolate": True}  # every replica is a process of its own
        options = Options.checked(model, **given)
        replicas = validate.count("replicas", replicas)
        self._summary = f"{options.summary(model)}, {replicas} Ray replicas"
        actor_options = dict(actor_options or {})
        threads = options.threads or math.ceil(actor_options.get("num_cpus") or 0) or None
        options = msgspec.structs.replace(options, processes=replicas, threads=threads)
        self._ownership = Owner(model, options)
        pickled = self._ownership.pack(model, options)
        self._actors = launch(pickled, replicas, actor_options)
        self._start(RayChannel(self._actors, owner=True), given["example"])

    def client(self) -> Client:
        """A handle that works in any task or actor of the cluster."""
        self._channel.check()
        return Client(self._actors, owner=self)
