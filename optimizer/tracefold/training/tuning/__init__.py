"""Passes that fit a published model to a new task: a head, pooling, and LoRA."""
