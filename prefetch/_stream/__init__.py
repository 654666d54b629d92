"""A stream: a bounded cache of results that is kept topped up while its readers drain it.

An element passes through these files in turn:

1. `feeder` takes it from the source and prepares it. `sources` knows which sources a reader can
   slice by itself, and copies an element that its source may overwrite.
2. `batcher` gathers it with others into a batch, which joins the `buffer`.
3. `sender` asks the engine for the batch's results, and asks again if an update makes them stale.
4. `stream` hands the result to a reader.
"""
