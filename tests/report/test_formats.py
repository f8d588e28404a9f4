import json
import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import SAMPLES, golden, parse, product, save

SHARED_BIAS = SAMPLES / "shared_bias.onnx"
HOSTILE = '[bold]a"b\\|<i>*c*\x1b[2J\nd[/x]'


def test_the_training_log(cli):
    assert cli("optimize", SHARED_BIAS, "--train").stdout == golden("shared_bias.train.log")
    assert cli("inspect", SHARED_BIAS, "--train").stdout == golden("shared_bias.train.log")


@pytest.mark.parametrize(
    ("name", "operands", "flags"),
    [
        ("promote_both.trace", [(1, 2), (3, 4), ([[1, 2, 3]], 5)], ["--promote"]),
        ("promote_one.trace", [(1, 2), (1, 3)], ["--promote"]),
        ("promote_manual.trace", [(10, 5)], ["--promote-input", "a"]),
    ],
)
def test_traces(cli, name, operands, flags):
    paths = [save(product(*pair), f"{index}.onnx") for index, pair in enumerate(operands)]
    assert cli("inspect", *paths, *flags, "--format", "trace").stdout == golden(name)
    assert sorted(os.listdir()) == paths


def test_numbers_outlive_folding(cli):
    graph = "(float[2] x) => (float[2] y) { k = Constant<value_float=4.0>() r = Sqrt(k) i = Identity(x) y = Mul(i, r) }"
    path = save(parse(graph), "m.onnx")
    assert cli("inspect", path).stdout.endswith("  %4 =   @3_Mul(  %3,  %2)\n")
    assert cli("optimize", path).stdout.endswith("forwarding order\n[    Linearize   ]   %4 =   @3_Mul(  %0,  %2)\n")


def test_verbose_shows_names_types_shapes_and_what_was_left(cli):
    line = "# h0: float[batch,2,8,8] = conv0(image: float[batch,1,8,8], conv0.weight: float[2,1,3,3], bias0: float[2])"
    assert line in cli("inspect", SHARED_BIAS, "-v").stdout
    path = save(parse("() => (float[900] y) { y = ConstantOfShape(s) }", s=[900]), "m.onnx")
    assert "Left @0_ConstantOfShape: it would store 3,600 bytes and free 8" in cli("optimize", path, "-v").stdout


def test_long_constants_are_abbreviated(cli):
    text = cli("inspect", SHARED_BIAS, "--format", "trace").stdout
    assert text.startswith("lazyTrace_23(%0: float) -> (%22) {\n")
    assert "...] (5x5x3x3)]()" in text
    assert max(map(len, text.splitlines())) < 130


def test_json_holds_both_orders(cli):
    dump = json.loads(
        cli("inspect", SHARED_BIAS, "--train", "--format", "json", "--freeze", "conv0.*", "--freeze", "bias0").stdout
    )
    [model] = dump["models"]
    assert (dump["version"], model["forward"], model["backward"]) == (1, list(range(10)), list(range(9, 0, -1)))
    assert model["values"][23] == {
        "id": 23,
        "name": "target",
        "kind": "input",
        "dtype": "float",
        "shape": ["batch", 320],
    }


def hostile_model():
    model = parse("(float[2] x) => (float[2] y) { y = Mul(x, w) }", w=(2,))
    model.graph.initializer[0].name = model.graph.node[0].input[1] = model.graph.node[0].name = HOSTILE
    return save(model, "m.onnx")


def test_names_stay_text_in_dot(cli):
    text = cli("inspect", hostile_model(), "--format", "dot", "-v").stdout
    statement = r'  \w+( -> \w+)?( \[(\w+=\w+, )*label="([^"\\]|\\["\\n])*"\])?;'
    assert all(re.fullmatch(statement, line) for line in text.splitlines()[1:-1])
    assert r"[bold]a\"b\\|<i>*c*\\x1b[2J\\nd[/x]" in text


def test_names_stay_text_in_the_terminal_markdown_and_feeds(cli):
    result = cli("optimize", hostile_model(), "-v", "--promote-input", HOSTILE, "--report", "r.md")
    shown = HOSTILE.replace("\x1b", "\\x1b").replace("\n", "\\n")
    assert shown in result.stdout
    assert f"Promoted: {shown}" in result.stderr
    assert r'\[bold\]a"b\\\|&lt;i>\*c\*\\x1b\[2J\\nd\[/x\]' in Path("r.md").read_text(encoding="utf-8")
    assert list(np.load("m.opt.feeds.npz")) == [HOSTILE] == [onnx.load("m.opt.onnx").graph.input[1].name]
