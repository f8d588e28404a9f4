"""Compares the changed regions of a heavy model alone, on made-up values, without running the layers around them."""


class UnprovedError(Exception):
    """Regions that run alone cannot show that the models agree. That does not mean that they differ."""
