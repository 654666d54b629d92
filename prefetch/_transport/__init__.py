"""The channel between the processes of one machine."""
