"""Steps that rewrite models which differ in more than their constants, so that they have one structure."""
