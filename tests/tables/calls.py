"""Optimizes several models in one call, and checks each program with its feeds against its original."""

import json

import numpy as np
import onnx

from support import assert_same, feeds_for, floats, run, save, weights
from tracefold import load_feeds


def low_rank(shape, rank, seed):
    return 0.1 * floats(shape[0], rank, seed=seed) @ floats(rank, shape[1], seed=seed + 1000)


def changed(model, **additions):
    """Return a copy with these arrays added to its initializers."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    stored = weights(model)
    for tensor in copy.graph.initializer:
        if tensor.name in additions:
            old = stored[tensor.name]
            new = np.asarray(old + additions[tensor.name], old.dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(new, tensor.name))
    return copy


class Call:
    def __init__(self, cli, folder, models, *flags, rtol=1e-5):
        paths = [save(model, folder / f"v{index}.onnx") for index, model in enumerate(models)]
        self.out = folder / "out"
        self.done = cli("optimize", *paths, "-o", f"{self.out}/", *flags)
        assert self.done.exit_code == 0, self.done.output
        self.report = json.loads((self.out / "report.json").read_text())
        self.entries = self.report["models"]
        self.compiles = self.report["compiles"]["after"]
        for index, model in enumerate(models):
            for feed in feeds_for(model):
                assert_same(run(model, feed), run(self.path(index), feed | self.feeds(index)), rtol)

    def path(self, index):
        return self.out / self.entries[index]["output"]

    def program(self, index=0):
        return onnx.load(self.path(index))

    def feeds(self, index):
        name = self.entries[index]["feeds"]
        return load_feeds(self.out / name) if name else {}

    def shapes(self, index):
        return {name: array.shape for name, array in self.feeds(index).items()}
