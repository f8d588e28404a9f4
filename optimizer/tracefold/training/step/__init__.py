"""One training step as a model of its own: forward, loss, backward and update."""
