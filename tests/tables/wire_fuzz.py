"""A fuzz target for the model reader and writer.

Usage: python tests/tables/wire_fuzz.py [libFuzzer flags]    (needs atheris)
"""

import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tracefold"]):
    from wire_checks import check_bytes, scrambled, seed_model

with tempfile.TemporaryDirectory() as corpus:
    for seed in range(8):
        Path(corpus, str(seed)).write_bytes(scrambled(seed_model(), random.Random(seed)))
    atheris.Setup([*sys.argv, corpus], check_bytes)
    atheris.Fuzz()
