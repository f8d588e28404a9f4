"""What is remembered of earlier models: in memory for one call or one cache, or in a file for many runs."""
