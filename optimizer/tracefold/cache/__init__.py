"""Keeps compiled programs in a process, for `TraceCache`, `tracefold run` and lazy tensors."""
