"""Symbolic types, shapes and shape vectors."""
