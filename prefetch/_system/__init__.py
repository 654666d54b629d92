"""The operating system: memory, threads, the GIL, signals, fork and exit."""
