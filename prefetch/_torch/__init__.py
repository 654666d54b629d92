"""The model on its device, and all else that needs torch."""
