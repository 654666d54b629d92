"""The engine itself: scheduling, the cache and the inference threads.

Start with `core`, which has the threads and the only lock. The rest is plain state under that lock,
with no thread, clock or torch, so that tests can drive it one call at a time:

- `state` acts on each message, and decides what an inference thread does next.
- `scheduler` follows each request until its reply. `items` has its records, `queues` picks the next
  batch for it, and `cache` keeps its results.
- `deadlines` refuses the calls that would miss their time-outs.
- `pacer` decides whether a partial batch waits for more callers.
- `latency` keeps how long calls have taken.
- `sessions` keeps the state of recurrent models between their steps.

`channel` connects callers in the engine's own process.
"""
