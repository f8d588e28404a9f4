"""The worklist driver, the size budget, and what a rule is. It knows no rule by name."""
