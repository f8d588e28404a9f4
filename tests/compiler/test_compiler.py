"""Every entry point goes through the one pipeline, and a pass needs only its line in the list."""

import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import tracefold
from support import ROOT, SAMPLES, entry, floats, parse
from tracefold import pipeline
from tracefold.events import Changed
from tracefold.options import OptionGroup, option
from tracefold.options.chosen import Options
from tracefold.program.passes import Pass
from tracefold.verify.verdict import FAILED, PASSED, Verdict

MODEL = SAMPLES / "shared_bias.onnx"
DATA = {"image": floats(2, 1, 8, 8), "target": floats(2, 320)}


@pytest.fixture
def counted(monkeypatch):
    seen = []

    def count_nodes(program):
        seen.append(len(program.model.graph))
        yield Changed("nodes counted", seen[-1])

    monkeypatch.setattr(
        pipeline, "OPTIMIZE", [*pipeline.OPTIMIZE, lambda: [Pass("CountingPass", count_nodes, log_tag="Count")]]
    )
    return seen


def test_every_entry_point_runs_the_listed_passes(cli, counted):
    tracefold.optimize(MODEL, verify=False)
    tracefold.train(MODEL, DATA, verify=False)
    tracefold.TraceCache().run(MODEL, {"image": DATA["image"]})
    cli("inspect", MODEL)
    cli("run", MODEL)
    assert counted == [9, 9, 9, 9, 9]


class NamingOptions(OptionGroup):
    heading = "Cleanup"

    prefix: str | None = option(None, "Name each node with this prefix.", "TEXT")


def name_nodes(program, prefix):
    for node in program.model.graph:
        node.name = prefix + node.outputs[0].name
    return [Changed("nodes named", len(program.model.graph))]


def check_names(comparison):
    if all(node.name.startswith("net/") for node in comparison.after.lazy.proto.graph.node):
        return Verdict(PASSED, "all nodes are named")
    return Verdict(FAILED, "a node has another name")


def naming(options: NamingOptions):
    if options.prefix:
        yield Pass("NamingPass", partial(name_nodes, prefix=options.prefix), check_names)


class QuotedOptions(OptionGroup):
    heading = "Cleanup"

    level: "int | None" = option(None, "A number.", "N")


def test_annotations_may_be_postponed():
    def builder(options: "QuotedOptions"):
        yield options.level

    [level] = QuotedOptions.options()
    assert level.types == [int, type(None)]
    assert Options("optimize", [QuotedOptions], {"level": 3}, {}).build([builder]) == [3]


@pytest.mark.parametrize("stage", ["EDIT", "OPTIMIZE", "EMIT"])
def test_a_builder_in_a_list_brings_its_option_and_its_check(monkeypatch, stage):
    monkeypatch.setattr(pipeline, stage, [*getattr(pipeline, stage), naming])
    assert entry(tracefold.optimize(MODEL, prefix="net/"))["verification"].endswith("; all nodes are named")
    with pytest.raises(tracefold.CheckError, match="a node has another name"):
        tracefold.optimize(MODEL, prefix="other/")


def test_the_compiler_names_no_feature():
    names = "float16|opset|batch|bake\\b|cut\\b|lora|base\\b|adapter|strip|promote_shapes|train\\b|passes\\.(?!Pass)"
    for path in (ROOT / "optimizer" / "tracefold" / "compiler").glob("*.py"):
        assert re.findall(names, path.read_text(encoding="utf-8"), re.IGNORECASE) == [], path.name


def test_a_plain_run_loads_nothing_of_training():
    code = "import sys, tracefold_cli.main as m; m.cli(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, "optimize", MODEL, "--no-log"], capture_output=True, text=True)
    assert "tracefold.verify.rewritten" in done.stdout.split()
    assert re.findall(r"tracefold\.(?:training|autodiff)\S*", done.stdout) == []


def test_a_pass_with_a_tag_is_in_the_log(counted):
    assert tracefold.optimize(MODEL, verify=False).log[:3] == [
        "[   PassRunner   ] Start running 'CountingPass'",
        "[      Count     ]      9 nodes counted",
        "[   PassRunner   ] Finished running 'CountingPass'",
    ]


def test_train_folds_again_without_rounding_like_optimize():
    graph = """(float[N,4,6] x) => (float[N,4,6] y) { c = Conv(x, w) s = Mul(c, scale) t = Sin(s) y = Add(t, bias) }"""
    model = parse(graph, w=(4, 4, 1), scale=np.full((4, 1), 1e7 / 3, "f"), bias=(6,))
    report = tracefold.train(model, {"x": floats(8, 4, 6), "target": floats(8, 4, 6)}, trainable="bias").report
    assert report["verified"] == "passed"
    assert report["notes"] == ["verification failed with fuse_channelwise, so rules that change rounding were skipped"]
