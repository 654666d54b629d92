"""The engine itself: scheduling, the cache and the inference threads."""
