"""Tied weights train as in PyTorch with no flag about ties, however they were exported."""

import copy

import numpy as np
import onnx
import pytest
import torch

import families
import tracefold

EXPORTS = {
    "older": {"dynamo": False},
    "older, unfolded": {"dynamo": False, "do_constant_folding": False},
    "dynamo": {"dynamo": True},
    "dynamo, unoptimized": {"dynamo": True, "optimize": False},
}
STEPS = 10


class Siamese(torch.nn.Module):
    """Its biases start at zero, and its two inner layers start equal."""

    def __init__(self, width):
        super().__init__()
        inner = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.LayerNorm(width), torch.nn.Tanh())
        self.tower = torch.nn.Sequential(torch.nn.LayerNorm(6), torch.nn.Linear(6, width), inner, copy.deepcopy(inner))
        self.head = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.LayerNorm(width))
        for name, weight in self.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.zeros_(weight)

    def forward(self, left, right):
        return self.head(self.tower(left) * self.tower(right))


def compare(module, feed, target, loss_of, export):
    """Train in both, and return tracefold's result."""
    inputs = tuple(map(torch.from_numpy, feed.values()))
    axes = {name: {0: "batch", 1: "length"} for name in feed}
    sizes = {"dynamic_axes": axes}
    if export["dynamo"]:
        sizes = {"dynamic_shapes": (tuple(axes.values()),) if isinstance(module, families.FirstOutput) else axes}
    names = {"input_names": list(feed), "external_data": False, "verbose": False}
    torch.onnx.export(module.eval(), inputs, "model.onnx", opset_version=18, **names, **sizes, **export)
    result = tracefold.train("model.onnx", feed | {"target": target}, epochs=STEPS, lr=0.1, momentum=0.9)
    optimizer, expected = torch.optim.SGD(module.parameters(), 0.1, 0.9), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(module(*inputs))
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    print(f"largest relative difference: {np.abs(np.divide(result.report['losses'], expected) - 1).max():.2g}")
    np.testing.assert_allclose(result.report["losses"], expected, 1e-4)
    assert len(result.report["parameters"]) == len(list(module.parameters()))
    return result


@pytest.mark.parametrize("export", EXPORTS)
def test_a_tied_gpt2_follows_pytorch(export):
    module, [_, feed] = families.build("gpt2")
    labels = torch.from_numpy(np.where(feed["attention_mask"], feed["input_ids"], -100))

    def loss_of(logits):
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    tuned = compare(module, feed, feed["input_ids"], loss_of, EXPORTS[export]).model
    assert sum(families.VOCABULARY in tensor.dims for tensor in tuned.graph.initializer) == 1
    onnx.checker.check_model(tuned)


@pytest.mark.parametrize("export", EXPORTS)
def test_a_new_siamese_network_follows_pytorch(export):
    torch.manual_seed(0)
    left, right, target = (torch.randn(4, 3, width) for width in (6, 6, 48))
    feed = {"left": left.numpy(), "right": right.numpy()}
    compare(Siamese(48), feed, target.numpy(), lambda y: torch.nn.functional.mse_loss(y, target), EXPORTS[export])
