"""--float16: which values can be halved, and halving them."""
