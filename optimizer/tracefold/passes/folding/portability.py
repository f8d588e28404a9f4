"""Keeps folding from writing ops that would stop a compiler from loading the model."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from tracefold.events import Event
from tracefold.ir.model import all_nodes
from tracefold.program.program import Program
from tracefold.rewrite.disabled import DisabledRewrites

# The ops of opset 23 that IREE lacks. TVM has only RMSNormalization.
_OP_WRITTEN_BY = {
    "fuse_attention": "Attention",
    "fuse_cached_attention": "Attention",
    "fuse_rms_norm": "RMSNormalization",
    "fuse_rotary_embedding": "RotaryEmbedding",
}


def withhold_new_ops(program: Program) -> list[Event]:
    """Switch off the rules for those of these ops that would lose the model a compiler."""
    if program.model.opset < 23:
        return []
    present = {node.op_type for root in program.model.roots() for node in all_nodes(root) if not node.domain}
    if "Attention" in present or "RotaryEmbedding" in present:
        return _disable(program, {"fuse_cached_attention"})  # It trusts an axis name, which no default may.
    return disable_rules_for(program, set(_OP_WRITTEN_BY.values()) - present)


def disable_rules_for(program: Program, ops: Set[str]) -> list[Event]:
    """Switch off the rules that would write these ops."""
    return _disable(program, {rule for rule, op in _OP_WRITTEN_BY.items() if op in ops})


def _disable(program: Program, rules: Set[str]) -> list[Event]:
    disabled = program.analysis(DisabledRewrites)
    program.keep(replace(disabled, rules=disabled.rules | rules))
    return []
