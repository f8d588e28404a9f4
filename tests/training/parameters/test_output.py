"""Classifiers as scikit-learn's exporter writes them: a label first, then the probabilities."""

import re

import numpy as np
import pytest

import tracefold
from support import floats, ops, parse, run

DATA = {"x": floats(8, 3), "target": np.arange(8) % 2}
ENDINGS = {2: "p = Softmax(z)", 1: "s = Sigmoid(z) r = Sub(one, s) p = Concat<axis=1>(r, s)"}


def classifier(columns, zipmap):
    output = "seq(map(int64, float)) named" if zipmap else "float[N,2] p"
    text = f"""(float[N,3] x) => (int64[?,?] label, {output}) {{ h = Tanh(x) z = MatMul(h, w) {ENDINGS[columns]}
        i = ArgMax<axis=1>(p) label = ai.onnx.ml.ArrayFeatureExtractor(classes, i)
        {"named = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(p)" if zipmap else ""} }}"""
    return parse(text, domains=["ai.onnx.ml"], w=(3, columns), one=1.0, classes=[0, 1])


@pytest.mark.parametrize("columns", ENDINGS)
def test_the_first_float_output_is_trained(columns):
    model = classifier(columns, zipmap=False)
    result = tracefold.train(model, DATA, loss="cross-entropy", epochs=2)
    _, probabilities = run(model, {"x": DATA["x"]})
    first, second = result.report["losses"]
    assert second < first == pytest.approx(-np.log(probabilities[range(8), DATA["target"]]).mean(), 1e-5)
    assert ops(result.model) == ops(model)


@pytest.mark.parametrize("name", [None, "named", "label"])
def test_the_advice_for_a_zipmap_works(name):
    model = classifier(2, zipmap=True)
    with pytest.raises(tracefold.TracefoldError, match="ZipMap") as refusal:
        tracefold.train(model, DATA, loss="cross-entropy", output_name=name)
    kept = re.findall(r"--keep-output (\w+)", str(refusal.value))
    tuned = tracefold.train(model, DATA, loss="cross-entropy", keep_output=kept).model
    assert [info.name for info in tuned.graph.output] == ["label", "named", "p"]


@pytest.mark.parametrize("columns", ENDINGS)
@pytest.mark.parametrize("name", ["named", "label"])
def test_a_head_replaces_the_last_layer(columns, name):
    tuned = tracefold.train(classifier(columns, zipmap=True), DATA, head=4, output_name=name).model
    assert ops(tuned) == {"Tanh": 1, "Gemm": 1}
