"""The `prefetch` command."""
