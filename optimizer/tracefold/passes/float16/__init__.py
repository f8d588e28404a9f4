"""--float16: chooses the nodes that can compute in float16, and converts them."""
