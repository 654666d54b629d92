"""Each place that encodes a large value, in a script that has too little memory for it."""

import pytest

from tests.processes.test_scarcity import words_of
from tests.support import linux_only

pytestmark = [linux_only, pytest.mark.slow]


@pytest.mark.parametrize(
    "encode",
    [
        "frames.encode([data])",
        "Lender(Pool(shared=False)).encode([data], [])",
        "weights.pack_state('state', data, None)",
        "rows._pack_element(np.frombuffer(data, np.uint8)[: 80 << 20], 0)",
    ],
)
def test_an_encoder_that_runs_out_of_memory_raises(encode):
    code = f"""
        from prefetch._data import rows, weights
        from prefetch._system.pool import Pool
        from prefetch._transport import frames
        from prefetch._transport.sharing import Lender
        data, ballast = bytes(200 << 20), []
        allow(10)
        while outcome(lambda: ballast.append(bytes(50 << 20))) == "answered":
            pass  # free-threaded Python's allocator has reserved address space ahead
        allow(100)
        print(outcome(lambda: {encode}))
    """
    assert words_of(code) == ["MemoryError"]
