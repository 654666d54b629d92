"""The port in this process: scheduling, the cache and the inference threads."""
