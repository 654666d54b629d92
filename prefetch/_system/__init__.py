"""What lies beneath: memory, threads, the GIL, signals, fork, exit, and torch's private parts."""
