"""Compares the changed regions of a heavy model alone, on made-up values, without running the layers around them."""
