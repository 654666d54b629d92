"""The port across the processes of one machine."""
