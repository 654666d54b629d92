import numpy as np

from prefetch._values.layout import Leaf, layout_of
from prefetch._values.port import Job
from prefetch._values.tree import LEAF

# Two layouts of the same size, whose rows must never share a batch.
LAYOUTS = [layout_of(LEAF, (Leaf("int64", shape),)) for shape in [(), (1,)]]
ANSWER = layout_of(LEAF, (Leaf("int64", (2,)),))  # a row's value, and the version


def job_of(values, layout=LAYOUTS[0], keyed=False, **fields):
    keys = [layout.digest + bytes([value % 256]) for value in values] if keyed else None
    return Job(layout, np.array(values, np.int64).tobytes(), len(values), keys=keys, **fields)


def values_in(data):
    return np.frombuffer(data, np.int64).tolist()


def answer(values, version):
    return np.array([(value, version) for value in values], np.int64).tobytes()
