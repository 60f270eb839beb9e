"""Turns messages into ids with the model's own chat template, and sampled ids back into a message."""
