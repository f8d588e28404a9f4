"""LoRA on convolutions gives PEFT's gradients, and for groups, which PEFT cannot merge, those of PyTorch."""

import numpy as np
import onnx
import peft
import pytest
import torch
from torch import nn

import tracefold
from support import floats, session

RANK, ALPHA = 2, 6


def gradients(layer, x, dynamo):
    """Return random factors for a layer, as PEFT lays them out, and the step's gradients of them."""
    torch.onnx.export(nn.Sequential(layer, nn.Tanh()).eval(), (x,), "m.onnx", input_names=["x"], dynamo=dynamo)
    result = tracefold.optimize(onnx.load("m.onnx"), train=True, optimizer="none", lora=RANK, lora_alpha=ALPHA)
    state = {name: floats(*array.shape, seed=len(array)) / 9 for name, array in sorted(result.state.items())}
    feed = {"x": x.numpy(), "target": np.zeros(layer(x).shape, np.float32), **state}
    found = session(result.step).run([f"{name}.grad" for name in state], feed)
    return [torch.tensor(array.T, requires_grad=True) for array in state.values()], [array.T for array in found]


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(4, 6, 3, stride=2, padding=1),
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
        nn.Conv2d(4, 6, 1, stride=2),
        nn.Conv3d(4, 6, 2),
    ],
)
def test_as_peft(layer, dynamo):
    x = torch.from_numpy(floats(3, 4, *[7] * len(layer.kernel_size)))
    factors, got = gradients(layer, x, dynamo)
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=["0"])
    tuned = peft.get_peft_model(nn.Sequential(layer, nn.Tanh()), config)
    trained = [weight for weight in tuned.parameters() if weight.requires_grad]
    for weight, factor in zip(trained, factors, strict=True):
        weight.data = factor.detach().reshape(weight.shape)
    tuned(x).square().mean().backward()
    for weight, gradient in zip(trained, got, strict=True):
        np.testing.assert_allclose(gradient, weight.grad.flatten(1), atol=1e-6)


@pytest.mark.parametrize("layer", [nn.Conv2d(4, 6, 3, 2, groups=2), nn.Conv1d(4, 4, 3, groups=4)])
def test_groups(layer):
    x = torch.from_numpy(floats(3, 4, *[7] * len(layer.kernel_size)))
    (first, second), got = gradients(layer, x, dynamo=False)
    kernel = layer.weight + ALPHA / RANK * (second @ first).reshape(layer.weight.shape)
    torch.func.functional_call(layer, {"weight": kernel}, x).tanh().square().mean().backward()
    for factor, gradient in zip((first, second), got, strict=True):
        np.testing.assert_allclose(gradient, factor.grad, atol=1e-6)
