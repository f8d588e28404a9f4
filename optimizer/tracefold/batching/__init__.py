"""Makes the fixed batch size of a model dynamic."""
