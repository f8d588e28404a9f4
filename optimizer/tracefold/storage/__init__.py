"""Reading and writing models, with their weights left on disk."""
