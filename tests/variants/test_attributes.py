from pathlib import Path

import numpy as np
import onnx
import pytest

from support import assert_same, floats, ops, run, save
from tracefold import TraceCache, load_feeds

X = floats(6, 4, seed=99)


def listed(count, seed):
    return f"[{', '.join(f'{value:.4f}' for value in floats(count, seed=seed))}]"


def pipeline(text, opsets='"": 18, '):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: [{opsets}"ai.onnx.ml": 3]> g {text}')


def regressor(seed, kind="float", opsets='"": 18, ', scaler_seed=None):
    scaler_seed = seed if scaler_seed is None else scaler_seed
    text = f"""({kind}[n,4] x) => (float[n,2] y) {{
        s = ai.onnx.ml.Scaler<offset={listed(4, scaler_seed)}, scale={listed(4, scaler_seed + 9)}>(x)
        y = ai.onnx.ml.LinearRegressor<coefficients={listed(8, seed)}, intercepts={listed(2, seed)}, targets=2>(s) }}"""
    return pipeline(text, opsets)


def classifier(seed, transform="SOFTMAX", labels="classlabels_ints=[7, 3, 5]", kind="int64", scores=3):
    return pipeline(f"""(float[n,4] x) => ({kind}[n] label, float[n,?] p) {{
        label, z = ai.onnx.ml.LinearClassifier<{labels}, coefficients={listed(4 * scores, seed)},
            intercepts={listed(scores, seed)}, post_transform="{transform}">(x)
        p = ai.onnx.ml.Normalizer<norm="L1">(z) }}""")


def imputer(seed):
    node = f"y = ai.onnx.ml.Imputer<imputed_value_floats={listed(4, seed)}, replaced_value_float=0.0>(x)"
    model = pipeline(f"(float[n,4] x) => (float[n,4] y) {{ {node} }}")
    model.graph.node[0].attribute[1].f = np.nan
    return model


@pytest.mark.parametrize(
    ("make", "x", "compiles"),
    [
        (regressor, X, 1),
        (lambda seed: regressor(seed, "double"), X.astype(np.float64), 1),
        (lambda seed: regressor(seed, "int64"), (5 * X).astype(np.int64), 1),
        (lambda seed: regressor(seed, opsets=""), X, 1),
        (lambda seed: regressor(seed, opsets='"": 9, '), X, 1),
        (classifier, X, 1),
        (lambda seed: classifier(seed, "LOGISTIC"), X, 1),
        (lambda seed: classifier(seed, "NONE", 'classlabels_strings=["a", "b", "c"]', "string"), X, 1),
        (lambda seed: classifier(seed, "SOFTMAX_ZERO"), X, 3),
        (lambda seed: classifier(seed, "LOGISTIC", "classlabels_ints=[0, 1]", scores=1), X, 3),
        (imputer, np.where(X > 0, X, np.nan), 1),
    ],
)
def test_retrained_pipelines(cli, report, make, x, compiles):
    paths = [save(make(seed), f"m{seed}.onnx") for seed in range(3)]
    cli("optimize", *paths, "--promote", "--verify", "-o", "out")
    written = report("out/report.json")
    assert written["compiles"]["after"] == compiles
    for path, entry in zip(paths, written["models"], strict=True):
        feeds = load_feeds(Path("out", entry["feeds"])) if entry["feeds"] else {}
        assert_same(run(path, {"x": x}), run(Path("out", entry["output"]), {"x": x, **feeds}), 1e-5)


def test_a_node_that_never_changes_stays(cli, report):
    paths = [save(regressor(seed, scaler_seed=0), f"m{seed}.onnx") for seed in range(2)]
    cli("optimize", *paths, "--promote", "-o", "out")
    left = ops(onnx.load(Path("out", report("out/report.json")["models"][0]["output"])))
    assert (left["Scaler"], left["LinearRegressor"]) == (1, 0)


def test_with_a_history_the_second_model_is_the_last_to_compile(cli, report):
    entries = []
    for seed in (0, 0, 1, 2, 0):
        cli("optimize", save(classifier(seed), "m.onnx"), "--history", "h.db", "-o", "out.onnx")
        entries += report("out.report.json")["models"]
    assert [entry["compiled"] for entry in entries] == [True, False, True, False, False]
    assert entries[2]["reason"].endswith("LinearClassifier changed and are now inputs")


def test_in_a_cache():
    cache = TraceCache()
    for seed in range(5):
        assert_same(run(regressor(seed), {"x": X}), cache.run(regressor(seed), {"x": X}), 1e-5)
    assert cache.compiles == 2


def test_trees_stay_and_the_reason_says_so(cli, report):
    def stump(threshold):
        return pipeline(f"""(float[n,4] x) => (float[n,1] y) {{ y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1,
            nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_featureids=[0,0,0], nodes_values=[{threshold},0.0,0.0],
            nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0],
            target_treeids=[0,0], target_nodeids=[1,2], target_ids=[0,0], target_weights=[1.0,2.0]>(x) }}""")

    cli("optimize", save(stump(0.1), "a.onnx"), save(stump(0.2), "b.onnx"), "--promote", "-o", "out")
    assert report("out/report.json")["models"][1]["reason"].endswith("changed, and trees cannot be promoted")
