"""Action chunks for control loops. Start with `queue.py`, which drives the other files."""
