import pytest

from support import parse, save, use_rules
from tracefold.rewrite.rule import RuleSet
from tracefold.rules import STANDARD_RULES


@pytest.fixture
def pair():
    """Save two models that have the same interface and constants, and other nodes."""

    def make(first, second, interface="(float[N,3] x) => (float[?,?] y)", /, **constants):
        return [
            save(parse(f"{interface} {{ {nodes} }}", **constants), name)
            for nodes, name in ((first, "a.onnx"), (second, "b.onnx"))
        ]

    return make


@pytest.fixture
def difference(cli):
    """Run `tracefold verify` on models that must be found to differ, and return its message."""

    def verify(*arguments):
        message = " ".join(cli("verify", *arguments, status=3).stderr.split())
        assert "differs from" in message
        return message

    return verify


@pytest.fixture
def add_rule(monkeypatch):
    """Make folding use one more rule than the standard ones."""
    return lambda rule: use_rules(monkeypatch, STANDARD_RULES + RuleSet([rule]))
