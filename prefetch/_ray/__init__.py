"""An engine whose replicas are Ray actors.

`channel.py` and `router.py` run in each calling process. `replica.py` and `registry.py` are the
actors: one for each copy of the model, and one that knows the current weights.
"""
