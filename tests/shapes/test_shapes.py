"""Every inferred shape and followed value, against what onnxruntime computes."""

import random
from collections import defaultdict

import numpy as np
import onnx
import pytest

import tracefold
from shape_cases import MAKERS, size_arithmetic, untested_by_onnx
from shape_trials import at_working_opset, check, operator_trials, varied, written
from support import assert_same, floats, folded, ops, parse, run
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.fallback import RANK_TRUSTED, SIZES_TRUSTED
from tracefold.storage.decode import decode
from tracefold.storage.reader import read_model

SEVERAL = "several nodes"
# Where the onnx package, or the standard, says another thing than onnxruntime does.
DISPUTED = [
    written('y = Einsum<equation="...qd,...kd->...qk">(a, b)', a=(1, 2, 3), b=(4, 5, 3)),
    written('y = Einsum<equation="bqd,bkd->bqk">(a, b)', a=(1, 2, 3), b=(4, 5, 3)),
    written("y = Resize(x, , s)", x=(1, 1, 10, 10), s=np.float32([1, 1, 0.7, 0.7])),
    written("y = Range(a, b, c)", a=np.float32(0.7), b=np.float32(3.5), c=np.float32(1.4)),
    written("y = PRelu(x, slope)", x=(1, 4), slope=(3, 4)),
    written("y = ReduceSum<keepdims=2>(x, a)", x=(2, 3), a=[1]),
    written("y = Concat<axis=1>(a, b)", a=(1, 0), b=(3, 2)),
    written("y = MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>(x)", x=(1, 1, 3)),
    written('y = NegativeLogLikelihoodLoss<reduction="none">(x, labels)', x=(3, 4), labels=[0, 1]),
]


def trials_by_op():
    groups = defaultdict(list)
    for trial in operator_trials():
        groups[trial.nodes[0].op_type if len(trial.nodes) == 1 else SEVERAL].append(trial)
    for trial in untested_by_onnx():
        groups[trial.nodes[-1].op_type].append(trial)
    return groups


def check_operators(most_cases, variations):
    """Return the faults, and the ops that ran. Each op has some of its cases checked, and variations of them."""
    faults, covered = [], set()
    for name, trials in trials_by_op().items():
        rng = random.Random(name)
        chosen = rng.sample(trials, min(most_cases, len(trials)))
        working = list(filter(None, map(at_working_opset, chosen)))
        if working:
            found, _ = check([*working, *(varied(rng.choice(working), rng) for _ in range(variations))], rng)
            faults += found
            covered.add(name)
    return faults, covered


def test_some_cases_of_every_op():
    faults, covered = check_operators(most_cases=2, variations=5)
    assert faults == []
    assert len(covered) > 150


@pytest.mark.slow
def test_all_cases_of_every_op_which_include_all_that_are_trusted():
    faults, covered = check_operators(most_cases=1000, variations=150)
    assert faults == []
    assert set(filter(onnx.defs.has, SIZES_TRUSTED | RANK_TRUSTED)) - covered == set()


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", MAKERS)
def test_ops_whose_sizes_take_arithmetic(make, count):
    rng = random.Random(0)
    faults, ran = check([make(rng) for _ in range(count)], rng)
    assert faults == []
    assert len(ran) > count / 8


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_folding_what_sizes_decide_keeps_the_result(count):
    rng = random.Random(1)
    _, ran = check([size_arithmetic(rng) for _ in range(count)], rng)
    assert len(ran) > count / 8
    for trial in ran:
        model = trial.model(lambda: False)
        del model.graph.output[:-1]
        feed = {name: floats(*trial.arrays[name].shape) for name in ("x", "u")}
        assert_same(run(model, feed), run(tracefold.optimize(model, verify=False).model, feed))


@pytest.mark.parametrize("trial", DISPUTED, ids=lambda trial: trial.nodes[0].op_type)
def test_disputed_shapes(trial):
    assert check([trial], random.Random(0)) == ([], [trial])


def test_a_wrong_rule_is_found(monkeypatch):
    monkeypatch.setattr("tracefold.shapes.analysis.RULES", {"Add": lambda op: [op.shape()]})
    faults, _ = check([written("y = Add(a, b)", a=(1,), b=(3,))], random.Random(0))
    assert len(faults) == 3  # with static, dynamic and mixed axes


def output_facts(trial):
    model = decode(read_model(trial.model(lambda: True)).lazy)
    return ShapeAnalysis(model).infer_all()[model.graph.outputs[0]]


def test_an_op_that_is_not_listed_has_only_a_type(monkeypatch):
    trial = written("y = Det(x)", x=(3, 2, 2))
    assert output_facts(trial).shape == (3,)
    monkeypatch.setattr("tracefold.shapes.fallback.SIZES_TRUSTED", frozenset())
    assert output_facts(trial)[:2] == (onnx.TensorProto.FLOAT, None)


@pytest.mark.parametrize(
    ("equation", "a", "b", "expected"),
    [
        ("bqd,bkd->bqk", (1, 2, 3), (4, 5, 3), (4, 2, 5)),
        ("i...j, ...jk", (2, 1, 3), (4, 3, 5), (4, 2, 5)),
        ("ii,j->ji", (2, 2), (3,), (3, 2)),
    ],
)
def test_einsum_is_inferred_in_full(equation, a, b, expected):
    assert output_facts(written(f'y = Einsum<equation="{equation}">(a, b)', a=a, b=b)).shape == expected


def test_the_last_n_of_n_rows_are_all_of_them():
    graph = """(float[N,3] x) => (float[?,3] y) { n = Shape<end=1>(x) start = Neg(n) y = Slice(x, start, end) }"""
    assert "Slice" not in ops(folded(parse(graph, end=[2**63 - 1]), [{"x": floats(n, 3)} for n in (0, 2)]).model)


def test_an_expand_to_the_batch_of_an_einsum_stays():
    graph = """(float[A,3] q, float[B,3] k) => (float[?,3] y) { s = Einsum<equation="...d,...d->...">(q, k)
        rows = Shape(s) t = Concat<axis=0>(rows, one) y = Expand(q, t) }"""
    assert "Expand" in ops(folded(parse(graph, one=[1]), [{"q": floats(1, 3), "k": floats(4, 3)}]).model)
