"""Converts a model to another opset."""
