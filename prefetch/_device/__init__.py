"""The model on its device. Everything here runs on an inference thread."""
