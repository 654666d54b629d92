"""The port across a Ray cluster."""
