"""Real exports from both of PyTorch's exporters. `make test-exports` runs these."""

import numpy as np
import pytest
import torch

import families
import tracefold
from support import entry, floats, session


@pytest.fixture(
    scope="module", params=[(name, dynamo) for name in families.FAMILIES for dynamo in (False, True)], ids=str
)
def exported(request, tmp_path_factory):
    family, dynamo = request.param
    module, feeds = families.build(family)
    families.export(module, feeds, path := tmp_path_factory.mktemp(family) / "model.onnx", dynamo=dynamo)
    return module.eval(), feeds, path


def test_folding_verifies_at_two_sizes(exported):
    _, feeds, path = exported
    for feed in feeds:
        result = entry(tracefold.optimize(path, inputs=feed, verify=True))
        assert (result["verified"], result["notes"]) == ("passed", [])


def test_folding_verifies_on_generated_inputs(exported):
    _, _, path = exported
    result = entry(tracefold.optimize(path, verify=True))
    assert (result["verified"], result["notes"]) == ("passed", [])


def test_gradients_match_pytorch(exported):
    module, feeds, path = exported
    result = tracefold.optimize(path, train=True, optimizer="none", inputs=feeds[0], verify=True)
    step = session(result.step, optimized=True, threads=2)
    named = dict(module.named_parameters(remove_duplicate=False))
    for feed in feeds:
        module.double().zero_grad()  # The reference is exact, so that only our own rounding counts.
        output = module(*(torch.from_numpy(a.astype(float) if a.dtype.kind == "f" else a) for a in feed.values()))
        target = floats(*output.shape)
        torch.nn.functional.mse_loss(output, torch.from_numpy(target).double()).backward()
        module.float()
        got = step.run([f"{name}.grad" for name in result.state], feed | result.state | {"target": target})
        assert {named[name] for name in result.state} >= {p for p in module.parameters() if p.grad is not None}
        largest = max(p.grad.abs().max().item() for p in module.parameters() if p.grad is not None)
        for name, gradient in zip(result.state, got, strict=True):
            if named[name].grad is not None:
                want = named[name].grad.numpy()
                is_zero = np.abs(want).max() < 1e-7 * largest
                assert np.abs(gradient - want).max() <= 1e-4 * (largest if is_zero else np.abs(want).max()), name
