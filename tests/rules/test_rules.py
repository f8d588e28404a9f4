from dataclasses import replace
from functools import wraps

import numpy as np
import pytest

import tracefold
from rule_cases import ROWS
from support import asking_for_new_ops, counts, entry, feeds_for, folded, ops, parse, use_rules
from tracefold.rewrite.rule import OpRule, RuleSet
from tracefold.rules import GENERAL_RULES, STANDARD_RULES

ROUNDING = STANDARD_RULES.inexact_names()


def cases(hits):
    return [pytest.param(*row, id=f"{row[0]}-{i}") for i, row in enumerate(ROWS) if (row[1] is not None) == hits]


def check(model, exact):
    has_optional = any(info.type.HasField("optional_type") for info in model.graph.input)
    feeds = [{}] if has_optional else list(feeds_for(model))
    if exact and "x" in feeds[0] and feeds[0]["x"].dtype.kind == "f" and feeds[0]["x"].size > 3:
        feeds[0]["x"].flat[:3] = [np.nan, np.inf, -np.inf]
    return folded(model, feeds, rtol=0 if exact else 1e-5, **asking_for_new_ops(model))


def watched(rule, asked):
    """Return a rule that notes its name in `asked` when it is tried."""
    if not isinstance(rule, OpRule):
        return rule

    @wraps(rule.apply)
    def apply(op, b):
        asked.add(rule.name)
        return rule.apply(op, b)

    return replace(rule, apply=apply)


@pytest.mark.parametrize(("rule", "left", "graph", "arguments"), cases(hits=True))
def test_rule_rewrites(rule, left, graph, arguments):
    model = parse(graph, **arguments)
    result = check(model, exact=rule not in ROUNDING)
    assert ops(result.model) == counts(left)
    assert entry(result)["rules"].get(rule)
    assert (
        rule not in entry(tracefold.optimize(model, skip_rule=rule, verify=False, **asking_for_new_ops(model)))["rules"]
    )


@pytest.mark.parametrize(("rule", "left", "graph", "arguments"), cases(hits=True))
def test_rule_passes_verification_which_tries_empty_axes(rule, left, graph, arguments):
    source = parse(graph, **arguments)
    model = entry(tracefold.optimize(source, **asking_for_new_ops(source)))
    assert model["rules"].get(rule)
    assert [note for note in model["notes"] if "verification" in note or "stopped" in note] == []


@pytest.mark.parametrize(("rule", "left", "graph", "arguments"), cases(hits=False))
def test_rule_leaves_a_near_miss(rule, left, graph, arguments, monkeypatch):
    asked = set()
    use_rules(monkeypatch, RuleSet([watched(each, asked) for each in STANDARD_RULES.rules]))
    assert rule not in entry(check(parse(graph, **arguments), exact=rule not in ROUNDING))["rules"]
    assert rule in asked or rule in GENERAL_RULES.names(), "the graph never reaches the rule"


def test_every_rule_has_a_hit_and_a_near_miss():
    tested_elsewhere = {"inline_function"}
    assert {row[0] for row in ROWS if row[1] is not None} == set(STANDARD_RULES.names()) - tested_elsewhere
    assert {row[0] for row in ROWS if row[1] is None} == set(STANDARD_RULES.names()) - tested_elsewhere - {"dead_code"}
