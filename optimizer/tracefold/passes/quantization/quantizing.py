"""The pass that chooses each matrix's bits, and stores it in them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tracefold.events import Event, Note
from tracefold.ir.edit import remove_dead
from tracefold.passes.keep_float32.selection import Selection, named_float32
from tracefold.passes.quantization import OPSET_WITH_BLOCKS, Quantized, WeightOptions
from tracefold.passes.quantization.dequantizing import read_integers, store
from tracefold.passes.quantization.matrices import Matrix, find_matrices, is_large, is_quantized, with_tables_once
from tracefold.passes.quantization.sensitivity import Trials
from tracefold.program.program import Program
from tracefold.shapes.builder import Builder
from tracefold.verify.options import VerifyOptions
from tracefold.weights import spans

_NOT_FINITE, _TRAINED, _SENSITIVE = "holds NaN or infinity", "trained", "too large an error at the outputs"
_MOST_ROUNDS = 6
_NOTED_SHARE = 0.2


class AlreadyQuantized(Note):
    template = "it is quantized already, so --weights leaves it as it is"


class NothingQuantized(Note):
    template = "--weights has stored nothing as integers"


class NotFinite(Note):
    names: list[str]
    template = "--weights leaves {names} in floats, as NaN and infinity have no integer"


class InputsNotQuantized(Note):
    names: list[str]
    template = "--weights leaves the inputs {names} in floats; --base or --bake-defaults can make constants of them"


class TrainedNotQuantized(Note):
    names: list[str]
    template = "--weights leaves {names} in floats for training; use --lora, or optimize the tuned model with --weights"


def quantize_weights(
    program: Program, options: WeightOptions, keep: Sequence[str], merges_tables: bool, verification: VerifyOptions
) -> Iterator[Event]:
    """Store the matrices as integers. Unless verification is off, those that harm the outputs get more bits."""
    model, named = program.model, named_float32(program, keep)
    if is_quantized(model):
        yield AlreadyQuantized()
        return
    found = list(find_matrices(model)) if model.opset >= OPSET_WITH_BLOCKS else []
    reasons = {matrix: reason for matrix in found if (reason := _why_it_stays(matrix, program, named))}
    matrices = [matrix for matrix in found if matrix not in reasons]
    if merges_tables:
        matrices = with_tables_once(model, matrices)
    listed = [matrix for matrix in found if matrix in reasons or matrix in matrices]
    if options.bits == 4:
        reasons |= {matrix: reason for matrix in matrices if (reason := _why_not_4_bits(matrix))}
    stored = {
        matrix: store(matrix, 8 if matrix in reasons else options.bits, options.block_size, model.spill)
        for matrix in matrices
    }
    if stored and verification.verify is not False:
        trials = Trials(program, options.bits, verification)
        for _ in range(_MOST_ROUNDS):
            if not (blamed := trials.to_blame(stored)):
                break
            for matrix in blamed:
                reasons[matrix] = _SENSITIVE
                if stored.pop(matrix).bits == 4:
                    stored[matrix] = store(matrix, 8, options.block_size, model.spill)
    b = Builder(program.shapes())
    for matrix, integers in stored.items():
        read_integers(b, matrix, integers)
    if stored:
        remove_dead(model, b.shapes.semantics, model.graph)
    else:
        yield NothingQuantized()
    for matrix in listed:
        bits, error = (
            (stored[matrix].bits, stored[matrix].error) if matrix in stored else (matrix.weight.dtype.bitwidth, 0.0)
        )
        yield Quantized(matrix.value.name, list(matrix.weight.dims), bits, error, reasons.get(matrix))
    yield from _notes(program, reasons, sum(matrix.weight.size for matrix in stored))


def _why_it_stays(matrix: Matrix, program: Program, named: Selection) -> str | None:
    if matrix.value in named.weights or any(use.node in named.nodes for use in matrix.uses):
        return "--keep-float32"
    if matrix.value.is_graph_input:
        return "an input's default"
    if matrix.value in program.model.pinned:
        return _TRAINED
    if matrix.value.is_graph_output or not all(use.is_layer for use in matrix.uses):
        return "not only a layer's weight"
    if not all(np.isfinite(part).all() for part in _parts(matrix)):
        return _NOT_FINITE
    if all(use.is_lookup for use in matrix.uses) and all((part == np.rint(part)).all() for part in _parts(matrix)):
        return "a table of whole numbers"  # They may be ids, sizes or a mask.
    return None


def _parts(matrix: Matrix) -> Iterator[np.ndarray]:
    return (np.frombuffer(chunk, matrix.weight.dtype.numpy()) for chunk in spans.chunks(matrix.weight.raw()))


def _why_not_4_bits(matrix: Matrix) -> str | None:
    if matrix.is_table and any(use.is_product for use in matrix.uses):
        return "a tied table"  # Its errors go straight into the logits: in 4 bits, GPT-2's perplexity is fourfold.
    if not matrix.has_one_product and matrix.shape[1] % 2:
        return "rows of odd length"
    return None


def _notes(program: Program, reasons: dict[Matrix, str], quantized: int) -> Iterator[Note]:
    """Yield warnings. Factors, or a head, that are small beside the `quantized` values need none."""
    if names := [matrix.value.name for matrix, reason in reasons.items() if reason == _NOT_FINITE]:
        yield NotFinite(names)
    trained = {matrix.value.name: matrix.weight for matrix, reason in reasons.items() if reason == _TRAINED}
    inputs = {matrix.value.name: matrix.weight for matrix in reasons if matrix.value.is_graph_input}
    inputs |= {name: binding.values[0] for name, binding in program.bindings.items() if is_large(binding.values[0])}
    for note, weights in ((TrainedNotQuantized, trained), (InputsNotQuantized, inputs)):
        if sum(weight.size for weight in weights.values()) > _NOTED_SHARE * quantized:
            yield note(list(weights))
