"""`infer_many`: from a list of samples to a request for each layout among them, and back."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from prefetch._calls.binding import Binding
from prefetch._data import results
from prefetch._data.errors import Error, InputError
from prefetch._data.keys import Keys
from prefetch._data.layout import Layout
from prefetch._data.messages import DIRECT, Reply, Request
from prefetch._data.rows import Rows, columns
from prefetch._data.samples import SINGLE, Form
from prefetch._system.pool import LARGE

_KIND = attrgetter("__class__", "dtype", "shape")


class Many:
    def __init__(self, binding: Binding, samples: Iterable[Any], keys: Keys | None) -> None:
        binding.check()
        if isinstance(samples, (str, bytes, Mapping)) or not isinstance(samples, Iterable):
            raise TypeError(f"samples must be a list of samples, got {type(samples).__name__}")
        samples = list(samples)
        self.messages: list[Request | Reply] = []
        self._binding = binding
        self._keys = None if keys is None else _one_each(keys, len(samples))
        self._runs: list[tuple[Sequence[int], list[Form]]] = []  # each message's places and forms
        if samples and not self._add_alike(samples):
            self._add_each(samples)

    def _add_alike(self, samples: list[Any]) -> bool:
        """Whether they are all small arrays of one dtype and shape that need no change."""
        first, count, info = samples[0], len(samples), self._binding.info
        try:
            alike = type(first) is np.ndarray and len(set(map(_KIND, samples))) == 1
        except (AttributeError, TypeError):
            return False
        if not alike or first.nbytes >= LARGE or info.pad is not None:
            return False
        if count > info.room_for(layout := self._encoded(0, first)[0].layout):
            return False
        data = b"".join(map(np.ndarray.tobytes, samples))
        if first.dtype != layout.storage[0]:
            data = np.frombuffer(data, first.dtype).astype(layout.storage[0]).tobytes()
        self._add(Rows(layout, count, (data,)), range(count), [SINGLE] * count)
        return True

    def _add_each(self, samples: list[Any]) -> None:
        encoded = list(map(self._encoded, range(len(samples)), samples))
        groups: dict[Layout, list[int]] = {}
        for place, (rows, _) in enumerate(encoded):
            groups.setdefault(rows.layout, []).append(place)
        for layout, group in groups.items():
            step = self._binding.info.samples_per_request(layout)
            for start in range(0, len(group), step):
                places = group[start : start + step]
                leaves = columns([encoded[place][0] for place in places])
                rows = Rows.stacked(
                    layout, len(places), leaves, self._binding.dispatcher.channel.pool
                )
                self._add(rows, places, [encoded[place][1] for place in places])

    def _encoded(self, place: int, sample: Any) -> tuple[Rows, Form]:
        try:
            return self._binding.encode(sample, False)
        except InputError as error:
            _name_the_index(error, place)
            raise

    def _add(self, rows: Rows, places: Sequence[int], forms: list[Form]) -> None:
        binding, dispatcher, keys, hit = self._binding, self._binding.dispatcher, None, None
        if binding.info.cached or self._keys:  # a bad key is an error with or without a cache
            keys = binding.keys_of(rows, True, self._keys and [self._keys[n] for n in places])
            if binding.info.cached:
                hit = dispatcher.channel.recall(keys)
            else:
                keys = None
        self.messages.append(hit or Request(dispatcher.next_id(), rows, keys, DIRECT, True))
        self._runs.append((places, forms))

    def results(self, replies: list[Reply]) -> list[Any]:
        if len(replies) == 1 and (rows := replies[0].rows) and (bare := rows.layout.bare):
            forms = self._runs[0][1]
            if bare[0] and forms.count(SINGLE) == len(forms):
                return list(map(np.ndarray.copy, rows.arrays()[0]))
        pairs, info = zip(replies, self._runs, strict=True), self._binding.info
        readers = [(results.reader_of(x, forms, info), places) for x, (places, forms) in pairs]
        order = [(place, row, read) for read, places in readers for row, place in enumerate(places)]
        found: list[Any] = []
        try:
            for _, row, read in sorted(order) if len(readers) > 1 else order:
                found.append(read(row))
        except (Error, MemoryError) as error:
            _name_the_index(error, len(found))
            raise
        return found


def _one_each(keys: Any, count: int) -> list[Any]:
    if isinstance(keys, (str, bytes)) or not isinstance(keys, Iterable):
        raise TypeError(f"keys must hold one key per sample, got {keys!r}")
    if len(listed := list(keys.tolist() if hasattr(keys, "tolist") else keys)) != count:
        raise ValueError(f"keys must hold one key per sample: got {len(listed)} for {count}")
    return listed


def _name_the_index(error: Exception, index: int) -> None:
    error.args = (f"at index {index}: {error}",)
