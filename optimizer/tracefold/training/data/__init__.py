"""Training data, checked against the model."""
