"""The rewrite engine: the kinds of rule, the worklist driver and the size budget. It knows no rule by name."""
