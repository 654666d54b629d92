"""While a pass runs on a device, the inference thread launches the batches that come."""

import queue
import threading

import numpy as np
import pytest

import prefetch
from prefetch._data.flight import Output
from prefetch._data.rows import Rows
from tests.support import PATIENCE, until

BATCH = np.ones((8, 2), np.float32)


class Flight:
    """Claims that its pass took an hour, so that the next is expected to take as long."""

    def __init__(self, parts):
        self.output = Output(Rows.joined(parts), 0.0, 3600.0, 0.0)
        self.ended, self.awaited, self.looks = threading.Event(), threading.Event(), 0

    def done(self):
        self.looks += 1
        return self.ended.is_set()

    def result(self):
        self.awaited.set()
        assert self.ended.wait(PATIENCE)
        return self.output


class Device:
    depth, entry_names, recompiles = 3, (), 0

    def __init__(self):
        self.flights = queue.SimpleQueue()

    def launch(self, parts, *_):
        self.flights.put(flight := Flight(parts))
        return flight

    def close(self):
        pass


@pytest.fixture(params=["thread", "client"])
def launch(request, monkeypatch):
    """Submits so many rows, and returns their future and their flight."""

    def launch(rows):
        future = handle.submit(BATCH[:rows], batched=True)
        flights.append(device.flights.get(timeout=PATIENCE))
        return future, flights[-1]

    device, flights = Device(), []
    monkeypatch.setattr("prefetch._torch.run.runner.loader", lambda *_: lambda *_: device)
    with prefetch.Engine(abs, device="cpu", max_batch=8) as engine:
        handle = engine if request.param == "thread" else engine.client()
        for rows in 1, 8:
            future, flight = launch(rows)
            assert flight.awaited.wait(PATIENCE)  # Nothing is known yet of how long it takes.
            flight.ended.set()
            future.result(PATIENCE)
        yield launch
        for flight in flights:
            flight.ended.set()


def test_batches_that_come_during_a_pass_fill_the_slots(launch):
    _, first = launch(8)
    until(lambda: first.looks > 2)
    launch(8)
    assert not first.awaited.is_set()
    launch(8)
    assert first.awaited.wait(PATIENCE)


def test_a_pass_that_ends_sooner_than_expected_is_answered(launch):
    future, flight = launch(8)
    until(lambda: flight.looks > 2)
    flight.ended.set()
    np.testing.assert_array_equal(future.result(PATIENCE), BATCH)


def test_small_batches_are_left_to_share_the_next_pass(launch):
    assert launch(1)[1].awaited.wait(PATIENCE)
