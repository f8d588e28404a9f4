"""Graphs as text: the log, the trace, JSON and DOT."""
