"""Makes up the inputs on which a model is tried. One set of them is a probe."""
