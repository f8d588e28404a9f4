"""The passes that do the everyday jobs on an export, one for each flag."""
