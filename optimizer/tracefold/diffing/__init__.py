"""What `tracefold diff` adds to the differences of two outlines: shapes, sketches, and how far weights have moved."""
