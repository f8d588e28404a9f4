"""The examples of docs/extending.md work as the page says."""

import re
import sys
import textwrap
from types import ModuleType

import numpy as np
import pytest

import tracefold
from support import ROOT, entry, floats, folded, ops, parse, run, use_rules
from tracefold import backends, pipeline
from tracefold.autodiff import registry
from tracefold.autodiff.gradients import indexing
from tracefold.rewrite.rule import RuleSet
from tracefold.rules import STANDARD_RULES, elementwise
from tracefold_cli.flags import declared_flags

PAGE = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
TWO_OUTPUTS = "(float[N,4] x) => (float[N,4] a, float[N,4] b) { i = Identity(x) a = Sin(i) b = Cos(x) }"


def example(start, beside=None):
    """Return the block that starts with some text as a module. It may use the names of a module that it goes into."""
    [code] = re.findall(rf"(?s)```py\n( *{re.escape(start)}.*?) *```", PAGE)
    module = ModuleType("example")
    vars(module).update(vars(beside) if beside else {})
    exec(textwrap.dedent(code), vars(module))
    return module


@pytest.fixture
def renaming(monkeypatch):
    """Add the example's pass to the pipeline, and return its module."""
    module = example("# passes/prefix/renaming.py")
    monkeypatch.setitem(sys.modules, "tracefold.passes.prefix.renaming", module)
    monkeypatch.setattr(pipeline, "EDIT", [*pipeline.EDIT, example("# passes/prefix/__init__.py").prefix_outputs])
    return module


@pytest.mark.usefixtures("renaming")
def test_the_pass_has_a_flag_a_keyword_and_a_check():
    assert ["--output-prefix"] in [flag.opts for flag in declared_flags("optimize")]
    result = tracefold.optimize(parse(TWO_OUTPUTS), output_prefix="net.", verify=True)
    assert [output.name for output in result.model.graph.output] == ["net.a", "net.b"]
    assert "the outputs were only renamed" in entry(result)["verification"]


def test_the_check_catches_a_broken_pass(renaming):
    rename = renaming.rename

    def mix_up(program, prefix):
        yield from rename(program, prefix)
        a, b = program.model.graph.outputs
        a.name, b.name = b.name, a.name

    renaming.rename = mix_up
    with pytest.raises(tracefold.CheckError, match="the renamed outputs are not the original's"):
        tracefold.optimize(parse(TWO_OUTPUTS), output_prefix="net.")


def test_the_rule(monkeypatch):
    use_rules(monkeypatch, STANDARD_RULES + RuleSet([example('@rule("Abs")', elementwise).abs_of_negation]))
    result = folded(parse("(float[N,4] x) => (float[N,4] y) { a = Neg(x) y = Abs(a) }"))
    assert ops(result.model) == {"Abs": 1}


def test_the_gradient(monkeypatch):
    monkeypatch.setitem(registry.RULES, "MaxUnpool", None)  # This removes the example's entry afterwards.
    example('@gradient("MaxUnpool")', indexing)
    graph = """(float[1,1,2] x) => (float[1,1,4] y) <int64[1,1,2] at = {0, 3}>
        { h = Mul(x, w) y = MaxUnpool<kernel_shape=[2], strides=[2]>(h, at) }"""
    result = tracefold.optimize(parse(graph, w=(2,)), train=True, optimizer="none", trainable="w")
    x, target = floats(1, 1, 2), floats(1, 1, 4, seed=1)
    _, gradient = run(result.step, {"x": x, "target": target, **result.state})
    np.testing.assert_allclose(gradient, ((x * result.state["w"] - target[..., [0, 3]]) * x / 2).ravel(), rtol=1e-5)


def test_the_backend(monkeypatch):
    monkeypatch.setitem(sys.modules, "tracefold.backends.iree", example("# backends/reference.py"))
    monkeypatch.setitem(backends._CLASSES, "iree", "Reference")  # It takes a name that the options know.
    cache, x = tracefold.TraceCache(backend="iree"), floats(2)
    for scale in (2, 3, 4):
        model = parse(f"(float[2] x) => (float[2] y) <float k = {{{scale}}}> {{ y = Mul(x, k) }}")
        np.testing.assert_array_equal(cache.run(model, {"x": x}), [x * scale])
    assert cache.compiles == 2
