"""Makes one program of a model's static exports at several sizes, for --promote-shapes."""
