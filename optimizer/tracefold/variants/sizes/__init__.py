"""--promote-shapes: one program from static exports of a model at several sizes."""
