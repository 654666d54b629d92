"""The operating system: memory, locks, fork and exit."""
