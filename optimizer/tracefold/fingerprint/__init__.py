"""What identifies a model whatever its inner names and its node order, and how two models differ."""
