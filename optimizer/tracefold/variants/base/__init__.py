"""Expresses a fine-tuned model as its base and small changes."""
