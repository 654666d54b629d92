"""`infer_many`: from a list of samples to a request for each layout among them, and back."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prefetch._calls.binding import Binding
from prefetch._data import decode
from prefetch._data.decode import ResultFormat
from prefetch._data.errors import Error, InputError, OverloadedError
from prefetch._data.layout import Layout
from prefetch._data.messages import Reply, Request
from prefetch._data.rows import Keys, Rows, columns
from prefetch._data.rules import NOT_AHEAD


class Many:
    def __init__(self, binding: Binding, samples: Iterable[Any], keys: Keys | None) -> None:
        binding.check()
        if isinstance(samples, (str, bytes, Mapping)) or not isinstance(samples, Iterable):
            raise TypeError(f"samples must be a list of samples, got {type(samples).__name__}")
        samples = list(samples)
        self.messages: list[Request | Reply] = []
        self._binding = binding
        self._keys = None if keys is None else _one_each(keys, len(samples))
        self._runs: list[
            tuple[Sequence[int], list[ResultFormat]]
        ] = []  # each message's places and forms
        self._encoded_samples: list[tuple[Rows, ResultFormat]] = []
        if samples and not self._add_alike(samples):
            self._encoded_samples = list(map(self._encoded, range(len(samples)), samples))
            self._add_by_layout()

    def is_sent_again(self, replies: list[Reply]) -> bool:
        """A model that keeps state refuses samples out of order. `messages` then has them in it."""
        if not (self._encoded_samples and any(reply.fault == NOT_AHEAD for reply in replies)):
            return False
        self.messages, self._runs, encoded = [], [], self._encoded_samples
        for layout, run in itertools.groupby(range(len(encoded)), lambda n: encoded[n][0].layout):
            self._add_group(layout, list(run), in_order=True)
        return True

    def _add_alike(self, samples: list[Any]) -> bool:
        """Whether they could all go in one request."""
        if (stacked := self._binding.encoder.stack(samples)) is None:
            return False
        rows, form = stacked
        if fits := rows.count <= self._binding.info.room_for(rows):
            self._add(rows, range(rows.count), [form] * rows.count)
        return fits

    def _add_by_layout(self) -> None:
        groups: dict[Layout, list[int]] = {}
        for place, (rows, _) in enumerate(self._encoded_samples):
            groups.setdefault(rows.layout, []).append(place)
        for layout, group in groups.items():
            self._add_group(layout, group, in_order=len(groups) == 1)

    def _add_group(self, layout: Layout, group: list[int], in_order: bool) -> None:
        step, encoded = self._binding.info.samples_per_request(layout), self._encoded_samples
        for start in range(0, len(group), step):
            places = group[start : start + step]
            leaves = columns([encoded[place][0] for place in places])
            rows = Rows.stacked(layout, len(places), leaves, self._binding.channel.pool)
            self._add(rows, places, [encoded[place][1] for place in places], in_order)

    def _encoded(self, place: int, sample: Any) -> tuple[Rows, ResultFormat]:
        try:
            return self._binding.encode(sample, False)
        except InputError as error:
            _name_the_index(error, place)
            raise

    def _add(
        self, rows: Rows, places: Sequence[int], forms: list[ResultFormat], in_order: bool = True
    ) -> None:
        binding, channel, keys, hit = self._binding, self._binding.channel, None, None
        if binding.info.cached or self._keys:  # a bad key is an error with or without a cache
            keys = binding.keys_of(rows, True, self._keys and [self._keys[n] for n in places])
            if binding.info.cached:
                hit = channel.recall(keys)
            else:
                keys = None
        request = Request(channel.next_id(), rows, keys, independent=True, ahead=not in_order)
        self.messages.append(hit or request)
        self._runs.append((places, forms))

    def results(self, replies: list[Reply]) -> list[Any]:
        found: dict[int, Any] = {}
        failed: dict[int, BaseException] = {}
        for reply, (places, forms) in zip(replies, self._runs, strict=True):
            values, errors = decode.outcomes_of(reply, forms)
            if len(replies) == 1 and not errors:
                return values
            found.update(zip(places, values, strict=True))
            failed.update({places[row]: error for row, error in errors.items()})
        if failed:
            if isinstance(error := failed[min(failed)], (Error, MemoryError)) and not isinstance(
                error, OverloadedError
            ):
                _name_the_index(error, min(failed))
            raise error
        return [found[place] for place in range(len(found))]


def _one_each(keys: Any, count: int) -> list[Any]:
    if isinstance(keys, (str, bytes)) or not isinstance(keys, Iterable):
        raise TypeError(f"keys must hold one key per sample, got {keys!r}")
    if len(listed := list(keys.tolist() if hasattr(keys, "tolist") else keys)) != count:
        raise ValueError(f"keys must hold one key per sample: got {len(listed)} for {count}")
    return listed


def _name_the_index(error: Exception, index: int) -> None:
    error.args = (f"at index {index}: {error}",)
