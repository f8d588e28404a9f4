"""Reverse-mode differentiation: a small engine, and a rule for each op."""
