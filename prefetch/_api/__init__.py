"""What users hold: every call is written once, against a channel."""
