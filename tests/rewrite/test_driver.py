"""The driver applies whatever rules it is given, records each replacement, and hides no bug."""

import pytest

import tracefold
from support import counts, entry, folded, ops, parse, use_rules
from tracefold.rewrite.driver import apply_rules
from tracefold.rewrite.record import RuleBugError
from tracefold.rewrite.rule import GraphRule, RuleSet, rule
from tracefold.rewrite.workspace import ModelRewrite
from tracefold.rules import STANDARD_RULES
from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.storage.lazy_proto import LazyProto

LINEAR = parse("(float[N,3] x) => (float[N,2] y) { m = MatMul(x, w) a = Add(m, b) y = Tanh(a) }", w=(3, 2), b=(2,))


def rewritten(model, rules):
    rewrite = ModelRewrite(decode(LazyProto(model)))
    apply_rules(rewrite, rules)
    return rewrite


@rule("Tanh")
def drop_tanh(op, b):
    return op[0]


@rule("Tanh")
def broken(op, b):
    b.Neg(op[0])
    return op.inputs[5]


class BrokenEverywhere(GraphRule):
    name = "broken"

    def visit(self, node):
        return node.inputs[5]


@rule("Tanh")
def endless(op, b):
    return b.Tanh(op[0])


@rule("Tanh")
def unlisted(op, b):
    return b.Sigmoid(op[0])


def test_only_the_given_rules_apply():
    result = encode(rewritten(LINEAR, RuleSet([drop_tanh])).model).proto
    assert ops(result) == counts("MatMul Add")


def test_a_rewrite_is_recorded_with_its_rule_and_its_node():
    [site] = rewritten(LINEAR, STANDARD_RULES).record.sites
    assert (site.rule, site.op_type) == ("gemm_bias", "Add")


@pytest.mark.parametrize(
    ("faulty", "words"),
    [
        (broken, "rule broken failed"),
        (BrokenEverywhere, "rule broken failed"),
        (endless, "endless did not come"),
        (unlisted, "Sigmoid, which has no row in KERNEL_TYPES"),
    ],
)
def test_a_bug_in_a_rule_raises_in_tests_and_is_a_note_for_users(monkeypatch, faulty, words):
    use_rules(monkeypatch, RuleSet([faulty]))
    monkeypatch.setattr("tracefold.rewrite.driver._MOST_VISITS_PER_NODE", 5)
    with pytest.raises(RuleBugError, match=words):
        tracefold.optimize(LINEAR)
    monkeypatch.delenv("TRACEFOLD_DEBUG")
    result = tracefold.optimize(LINEAR, verify=True)
    assert [words in note for note in entry(result)["notes"]] == [True]
    assert ops(result.model) == ops(LINEAR)


def test_a_new_value_never_takes_the_name_of_one_that_has_gone():
    """The verifier would take them for a pair."""
    text = """(float[2,3] x) => (float[6] y, float[2,1,3,1] z) { const = Identity(x) y = Reshape(const, flat)
        u = Unsqueeze(x, one) z = Unsqueeze(u, last) }"""
    result = folded(parse(text, flat=[6], one=[1], last=[3])).model
    assert [each.name for each in result.graph.initializer] == ["flat", "const_1"]
