"""Training: chooses a model's parameters, builds its training step, and runs that step on data."""
