"""Which constants are trained."""
