"""The channel across a Ray cluster."""
