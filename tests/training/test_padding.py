import numpy as np
import pytest

import tracefold
from support import floats, parse, weights

TABLE = floats(7, 7)
MASK = (np.arange(5) < np.array([2, 5, 3, 4, 2])[:, None]).astype(np.int64)
TOKENS = np.random.default_rng(0).integers(1, 7, MASK.shape) * MASK
FOLLOWING = np.roll(TOKENS, -1, axis=1)


def cross_entropy(tokens, labels):
    logits = TABLE[tokens]
    return np.mean(np.logaddexp.reduce(logits, -1) - logits[np.arange(len(labels)), labels])


def losses(inputs, data, ids="input_ids", **options):
    """Return the loss on all of the data, as training and as validation in smaller batches find it."""
    text = f"(int64[N,L] {ids}, {inputs}) => (float[N,L,7] y) {{ y = Gather(table, {ids}) }}"
    model, data = parse(text, table=TABLE), {ids: TOKENS, **data}
    whole = tracefold.train(model, data, lr=0, **options).report
    assert whole["verified"] == "passed"
    parts = tracefold.train(model, data, lr=0, validation=data, batch_size=2, verify=False, **options).report
    return [whole["losses"][0], parts["epochs"][0]["validation_loss"]]


@pytest.mark.parametrize(
    ("declared", "mask"),
    [
        ("int64[N,L]", MASK),
        ("bool[N,L]", MASK > 0),
        ("float[N,L]", MASK),
        ("float[N,L]", (MASK - 1) * 1e9),
        ("int64[N,T]", np.pad(MASK, [(0, 0), (2, 0)], constant_values=1)),
    ],
    ids=["integers", "booleans", "floats", "added to scores", "with a past"],
)
def test_masked_positions_are_out_of_the_loss(declared, mask):
    counted = MASK[:, 1:] > 0
    expected = cross_entropy(TOKENS[:, :-1][counted], TOKENS[:, 1:][counted])
    found = losses(f"{declared} attention_mask", {"attention_mask": mask, "target": TOKENS})
    assert found == pytest.approx([expected] * 2, 1e-5)


@pytest.mark.parametrize(
    ("name", "options", "counted"),
    [
        ("attention_mask", {}, MASK > 0),
        ("attention_mask", {"learn_padding": True}, MASK >= 0),
        ("mask", {}, MASK > 0),
        ("padding_mask", {}, MASK >= 0),
    ],
)
def test_a_target_that_is_shifted_already(name, options, counted):
    found = losses(f"int64[N,L] {name}", {name: MASK, "target": FOLLOWING}, loss="cross-entropy", **options)
    assert found == pytest.approx([cross_entropy(TOKENS[counted], FOLLOWING[counted])] * 2, 1e-5)


@pytest.mark.parametrize(("step", "counted"), [(1, MASK > 0), (2, MASK[:, ::2] >= 0)])
def test_labels_of_an_unknown_length_are_masked_if_the_mask_is_as_long(step, counted):
    text = """(int64[N,L] input_ids, int64[N,M] attention_mask) => (float[N,?,7] y) {
        kept = Slice(input_ids, start, end, axis, step) y = Gather(table, kept) }"""
    model = parse(text, table=TABLE, start=[0], end=[99], axis=[1], step=[step])
    data = {"input_ids": TOKENS, "attention_mask": MASK, "target": FOLLOWING[:, ::step]}
    [loss] = tracefold.train(model, data, lr=0, loss="cross-entropy").report["losses"]
    assert loss == pytest.approx(cross_entropy(TOKENS[:, ::step][counted], FOLLOWING[:, ::step][counted]), 1e-5)


def test_an_encoder_says_nothing_of_a_decoders_labels():
    data = {"input_ids": FOLLOWING, "attention_mask": MASK, "target": FOLLOWING}
    inputs = "int64[N,L] input_ids, int64[N,L] attention_mask"
    found = losses(inputs, data, "decoder_input_ids", loss="cross-entropy")
    assert found == pytest.approx([cross_entropy(TOKENS.ravel(), FOLLOWING.ravel())] * 2, 1e-5)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("learn_padding", [False, True])
def test_lookups_do_not_train_the_padding_row(is_tied, learn_padding):
    table, head = floats(5, 3) * (np.arange(5) != 1)[:, None], floats(5, 3, seed=1)
    nodes = f"e = Gather(table, ids) h = Add(e, one) y = Gemm<transB=1>(h, {'table' if is_tied else 'head'})"
    model = parse(f"(int64[N] ids) => (float[N,5] y) {{ {nodes} }}", table=table, head=head, one=1.0)
    target, head = floats(5, 5, seed=2), table if is_tied else head
    error = 2 * ((table + 1) @ head.T - target) / target.size
    gradient = error @ head * ((np.arange(5) != 1) | learn_padding)[:, None] + is_tied * error.T @ (table + 1)
    result = tracefold.train(model, {"ids": np.arange(5), "target": target}, lr=1, learn_padding=learn_padding)
    np.testing.assert_allclose(weights(result.model)["table"], table - gradient, atol=1e-5)
    assert result.report["padding_rows"] == ({} if learn_padding else {"table": 1})
    assert "expected loss and gradient" in result.report["verification"]
