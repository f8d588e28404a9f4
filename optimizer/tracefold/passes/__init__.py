"""The passes that fold, promote and copy constants."""
