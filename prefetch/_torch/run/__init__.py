"""Runs batches and operations on one replica of the model."""
