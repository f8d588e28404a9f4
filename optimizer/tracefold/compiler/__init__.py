"""Runs a pipeline: reads the sources, compiles each program, has it written, and verifies it. It knows no pass."""
