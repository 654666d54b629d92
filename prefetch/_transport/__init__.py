"""The channel between processes: Unix sockets with shared memory, or TCP."""
