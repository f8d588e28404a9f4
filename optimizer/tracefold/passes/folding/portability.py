"""Keeps folding from writing ops that would stop a compiler from loading the model."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from tracefold.events import Event
from tracefold.ir.model import all_nodes
from tracefold.program.program import Program
from tracefold.rewrite.disabled import DisabledRewrites

# The ops of opset 23 that IREE lacks. TVM has only RMSNormalization.
_RULE_THAT_WRITES = {
    "Attention": "fuse_attention",
    "RMSNormalization": "fuse_rms_norm",
    "RotaryEmbedding": "fuse_rotary_embedding",
}


def withhold_new_ops(program: Program) -> list[Event]:
    """Switch off the rules for those of these ops that would lose the model a compiler."""
    if program.model.opset < 23:
        return []
    present = {node.op_type for root in program.model.roots() for node in all_nodes(root) if not node.domain}
    if "Attention" in present or "RotaryEmbedding" in present:
        return []
    return disable_rules_for(program, _RULE_THAT_WRITES.keys() - present)


def disable_rules_for(program: Program, ops: Set[str]) -> list[Event]:
    """Switch off the rules that would write these ops."""
    disabled, rules = program.analysis(DisabledRewrites), {rule for op, rule in _RULE_THAT_WRITES.items() if op in ops}
    program.keep(replace(disabled, rules=disabled.rules | rules))
    return []
