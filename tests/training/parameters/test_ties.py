import numpy as np
import pytest

import tracefold
from support import floats, parse, run, weights

CONSTANTS = {
    **dict.fromkeys(["w", "v", "u"], (4, 4)),
    **dict.fromkeys(["bias", "gain"], (4,)),
    "zeros": np.zeros(4, "f"),
    "ones": np.ones(4, "f"),
    "blank": np.ones((4, 4), "f"),
    "first": [0],
}


def pair(nodes, **constants):
    return parse(f"(float[N,4] a, float[N,4] b) => (float[N,4] y) {{ {nodes} }}", **CONSTANTS | constants)


def towers(nodes):
    """Apply nodes from `in_$` to `out_$` to both inputs."""
    both = [f"in_{side} = Identity({side}) {nodes.replace('$', side)}" for side in "ab"]
    return f"{' '.join(both)} y = Sub(out_a, out_b)"


def parameters(model, **options):
    return sorted(tracefold.optimize(model, train=True, step=False, **options).report["training"]["parameters"])


TOWERS = {
    "bias": ("m$ = MatMul(in_$, w) s$ = Add(m$, bias) out_$ = Tanh(s$)", "bias w"),
    "zero bias": ("m$ = Gemm(in_$, w, zeros) out_$ = Tanh(m$)", "w zeros"),
    "reshaped zero bias": ("m$ = MatMul(in_$, w) r$ = Unsqueeze(zeros, first) out_$ = Add(m$, r$)", "w zeros"),
    "one zero bias for two layers": (
        "m$ = Gemm(in_$, w, zeros) t$ = Tanh(m$) n$ = MatMul(t$, v) out_$ = Add(n$, zeros)",
        "v w zeros zeros.copy",
    ),
    "a zero bias under another name": (
        "m$ = Gemm(in_$, w, zeros) t$ = Tanh(m$) out_$ = Gemm(t$, v, second)",
        "second v w zeros",
    ),
    "normalizations first and last": (
        "n$ = LayerNormalization(in_$, ones, zeros) m$ = MatMul(n$, w) out_$ = LayerNormalization(m$, ones, zeros)",
        "ones ones.copy w zeros zeros.copy",
    ),
    "two normalizations of one product": (
        """m$ = MatMul(in_$, w) q$ = LayerNormalization(m$, ones) k$ = LayerNormalization(m$, ones)
        out_$ = Mul(q$, k$)""",
        "ones ones.copy w",
    ),
    "a trained scale with a zero bias": ("out_$ = LayerNormalization(in_$, gain, zeros)", "gain zeros"),
    "a matrix of ones": ("out_$ = MatMul(in_$, blank)", "blank"),
}


@pytest.mark.parametrize("name", TOWERS)
def test_the_towers_of_a_siamese_network_stay_equal(name):
    nodes, expected = TOWERS[name]
    data = {"a": floats(8, 4), "b": floats(8, 4, seed=1), "target": floats(8, 4, seed=2)}
    result = tracefold.train(pair(f"second = Identity(zeros) {towers(nodes)}"), data, epochs=2, lr=0.1)
    assert sorted(result.report["parameters"]) == expected.split()
    assert not run(result.model, {"a": data["a"], "b": data["a"]})[0].any()


BLOCK = "n{1} = LayerNormalization({0}, ones, zeros) m{1} = Gemm(n{1}, w, zeros) {1} = Add({0}, m{1})"
CELL = "p{1} = MatMul(b, w) q{1} = MatMul({0}, u) s{1} = Add(p{1}, q{1}) t{1} = Add(s{1}, {2}) {1} = Tanh(t{1})"
FIRST_CELL = "p = MatMul(a, w) t = Add(p, {0}) h = Tanh(t)"
CASES = {
    "a block applied again": (
        f"e = MatMul(a, v) {BLOCK.format('e', 'h')} {BLOCK.format('h', 'i')} {BLOCK.format('i', 'y')}",
        "ones v w zeros zeros.copy",
    ),
    **{
        f"an unrolled RNN with {bias}": (
            f"{FIRST_CELL.format(bias)} {CELL.format('h', 'i', bias)} {CELL.format('i', 'y', bias)}",
            f"{bias} u w",
        )
        for bias in ("bias", "zeros")
    },
    "fills of layers that differ": (
        "m = MatMul(a, w) n = LayerNormalization(m, ones) o = MatMul(n, v) y = LayerNormalization(o, ones)",
        "ones ones.copy v w",
    ),
    "a vector beside matrices that differ": ("h = Gemm(a, w, bias) y = Gemm(h, v, bias)", "bias bias.copy v w"),
    "a trained normalization in two places": (
        "m = MatMul(a, w) n = LayerNormalization(m, gain) o = MatMul(n, v) y = LayerNormalization(o, gain)",
        "gain v w",
    ),
    "a cloned layer": (
        "clone = Identity(w) h = Gemm(a, w, zeros) y = Gemm(h, clone, zeros)",
        "clone w zeros zeros.copy",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_only_what_an_exporter_tied_is_copied(name):
    nodes, expected = CASES[name]
    assert parameters(pair(nodes)) == sorted(expected.split())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "v w zeros zeros.copy"),
        ({"insert_constants": True}, "v v.copy w w.copy zeros zeros.copy zeros.copy_1 zeros.copy_2"),
        ({"insert_constants": True, "keep_tied": ["w", "z*"]}, "v v.copy w zeros"),
        ({"insert_constants": False}, "v w zeros"),
        ({"keep_tied": "zeros"}, "v w zeros"),
    ],
)
def test_the_flags_override_the_signs(options, expected):
    model = pair(towers(TOWERS["one zero bias for two layers"][0]))
    data = dict.fromkeys(["a", "b", "target"], floats(2, 4))
    assert sorted(tracefold.train(model, data, verify=False, **options).report["parameters"]) == expected.split()
    assert parameters(model, **options) == expected.split()


@pytest.mark.parametrize("second", ["val_2 = Identity(val_1)", ""], ids=["named twice", "stored twice"])
@pytest.mark.parametrize(("module", "count"), [("dense_1", 1), ("other", 2)])
def test_a_matrix_that_was_folded_for_each_call_of_its_module_is_one(second, module, count):
    nodes = f'{second} ["/dense/MatMul"] p = MatMul(a, val_1) ["/{module}/MatMul"] q = MatMul(b, val_2) y = Sub(p, q)'
    model = pair(nodes, **dict.fromkeys(["val_1"] if second else ["val_1", "val_2"], floats(4, 4, seed=9)))
    assert len(parameters(model)) == count
    assert len(parameters(model, lora=1)) == 2 * count


TABLE = floats(6, 4)
HEADS = {
    "Transpose": ("t = Transpose(table) y = MatMul(h, t)", {}),
    "Gemm": ("y = Gemm<transB=1>(h, table)", {}),
    "Identity": ("head = Identity(table) y = Gemm<transB=1>(h, head)", {}),
    "stored twice": ("y = Gemm<transB=1>(h, head)", {"head": TABLE}),
    "stored transposed": ("y = MatMul(h, head)", {"head": TABLE.T}),
}


def language_model(head):
    nodes, constants = HEADS[head]
    text = f"(int64[N] ids) => (float[N,6] y) {{ e = Gather(table, ids) h = Tanh(e) {nodes} }}"
    return parse(text, **constants, table=TABLE)


@pytest.mark.parametrize("head", HEADS)
def test_a_tied_embedding_gets_both_gradients_and_is_stored_once(head):
    ids, target = np.arange(6), floats(6, 6, seed=1)
    hidden = np.tanh(TABLE)
    error = 2 * (hidden @ TABLE.T - target) / target.size
    gradient = error.T @ hidden + error @ TABLE * (1 - hidden**2)
    [(name, table)] = weights(tracefold.train(language_model(head), {"ids": ids, "target": target}, lr=1).model).items()
    assert name == "table"
    np.testing.assert_allclose(table, TABLE - gradient, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"insert_constants": True}, ["head", "table"]),
        ({"insert_constants": True, "keep_tied": "head"}, ["table"]),
        ({"insert_constants": False}, ["table"]),
        ({"trainable": "head"}, ["table"]),
    ],
)
def test_flags_reach_a_table_by_the_name_of_its_transposed_copy(options, expected):
    assert parameters(language_model("stored transposed"), **options) == expected


def test_a_resumed_run_takes_its_ties_from_the_checkpoint():
    model, data = (
        pair(towers(TOWERS["bias"][0])),
        {"a": floats(4, 4), "b": floats(4, 4, seed=1), "target": floats(4, 4)},
    )
    ties = {"insert_constants": True, "keep_tied": "bias", "verify": False}
    tracefold.train(model, data, checkpoint="c.npz", epochs=1, **ties)
    resumed = tracefold.train(model, data, checkpoint="c.npz", resume=True, epochs=2, verify=False)
    assert resumed.model == tracefold.train(model, data, epochs=2, **ties).model


@pytest.mark.parametrize(("name", "parameters"), [("node_clone", 1), ("/layer/Identity", 1), ("Identity", 2)])
def test_a_clone_in_the_models_code_is_no_weight_of_its_own(name, parameters):
    nodes = "a = Identity(w) b = Identity(w) h = MatMul(x, a) t = Tanh(h) y = MatMul(t, b)"
    model = parse(f"(float[N,4] x) => (float[N,4] y) {{ {nodes} }}", w=(4, 4))
    for index, node in enumerate(model.graph.node[:2]):
        node.name = f"{name}_{index}"
    assert len(tracefold.optimize(model, train=True, optimizer="none").state) == parameters
