"""Decides which constants are trained, which of them are one weight, and what users call them."""
