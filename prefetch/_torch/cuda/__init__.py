"""Overlaps copies with compute on a CUDA device, and records and replays graphs."""
