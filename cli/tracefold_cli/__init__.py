"""The `tracefold` command."""
