"""How blocks of shared memory are lent, read in place and given back."""

import gc
import threading

import numpy as np
import pytest
import torch

import prefetch
from prefetch._system.memory import Segment
from tests.internals import lone
from tests.processes.test_shared_memory import WIDTH, either, large
from tests.support import HAS_GIL, PATIENCE, linux_only, output_of, python, until

pytestmark = linux_only


@either
def test_a_full_batch_is_read_where_its_caller_put_it(remote, monkeypatch):
    monkeypatch.setattr(
        "prefetch._torch.run.host.join_into", lambda *_: pytest.fail("a second copy")
    )
    x = {"camera": np.stack([large(1), large(2)]), "gain": np.float32([3, 4])}
    with (
        prefetch.Engine(lambda x: x["camera"][:, -1] * x["gain"], device="cpu") as engine,
        engine.client() if remote else engine as handle,
    ):
        assert [y.tolist() for y in handle.stream([x] * 9, batched=True)] == [[3, 8]] * 9


def test_memory_that_cannot_be_mapped_fails_one_call_and_then_the_socket_serves(monkeypatch):
    behind = Segment.behind.__func__

    def scarce(kind, descriptor):
        if threading.current_thread().name == "prefetch-server":
            raise OSError("Cannot allocate memory")
        return behind(kind, descriptor)

    monkeypatch.setattr(Segment, "behind", classmethod(scarce))
    with prefetch.Engine(torch.neg) as engine, engine.client() as client:
        with pytest.raises(RuntimeError, match="could not be mapped"):
            client.infer(large(1), timeout=PATIENCE)
        assert client.infer(large(2), timeout=PATIENCE)[-1] == -2


def test_a_lone_callers_large_result_goes_back_without_another_call():
    with prefetch.Engine(lambda x: x.repeat(1, WIDTH)) as engine, engine.client() as client:
        assert lone(client).infer([2.0])[-1] == 2
        lenders = [each.endpoint.lender for each in engine._server._connections.values()]
        # Without a GIL, the I/O thread frees what it has made, and it may be asleep.
        until(lambda: (HAS_GIL or gc.collect() >= 0) and not any(x.lent for x in lenders))
        assert any(lender.offered for lender in lenders)


def test_a_forked_child_takes_no_block_from_its_parents_pool():
    code = """
        import os
        from prefetch._system.pool import Pool
        pool = Pool(shared=True)
        assert pool.take(1 << 20) is not None
        if not os.fork():
            os._exit(pool.take(1 << 20) is not None)
        print(os.wait()[1])
    """
    assert output_of(python(code)) == "0\n"
