"""From a model to a training step."""
