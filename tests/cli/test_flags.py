import os
import subprocess
import sys

import onnx
import pytest

import tracefold
from support import SAMPLES, parse, save, shell
from tracefold.options import parse_size, shape_syntax

MODEL = SAMPLES / "shared_bias.onnx"


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["optimize", "--help"], ["train", "-h"]])
def test_help_and_version_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tracefold_cli", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "rich"}


def test_the_library_imports_neither_click_nor_rich():
    code = "import sys; from tracefold import *; print({'click', 'rich'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_the_public_api():
    names = (
        "CheckError DiffResult OptionError Result TraceCache TracefoldError TrainResult __version__ "
        "diff evaluate lazy load_feeds optimize train"
    )
    assert tracefold.__all__ == names.split()
    assert tracefold.lazy.__all__ == ["Tensor", "cache", "compute", "no_promotion", "op", "using"]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("10MB", 10**7),
        ("10 MiB", 10 << 20),
        ("1.5k", 1536),
        ("2gb", 2 * 10**9),
        ("1,000,000", 10**6),
        ("1e6", 10**6),
        ("8 bytes", 8),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "typed", ["a/in:0=1x3x4", "a/in:0=1,3,4", "a/in:0 = [1, 3, 4]", "a/in:0=(1,3,4,)", "a/in:0:1,3,4", "a/in:0=1X?X4"]
)
def test_shapes_as_people_type_them(cli, typed):
    cli(
        "optimize",
        save(parse('(float[N,3,W] "a/in:0") => (float[N,3,W] y) { y = Neg("a/in:0") }'), "m.onnx"),
        "--input-shape",
        typed,
    )
    assert [dim.dim_value for dim in onnx.load("m.opt.onnx").graph.output[0].type.tensor_type.shape.dim] == [1, 3, 4]


TWO = {"a": [1, 3], "b": [1, 8]}


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("a:1x3,b:1x8", TWO),
        ("a=1,3 b=1,8", TWO),
        ("a=1,3,b=1,8", TWO),
        ("a:1,3;b:1,8;", TWO),
        (" a = 1, 3, b = 1, 8 ", TWO),
        ("a:[1,3] b:[1,8]", TWO),
        ("a[1,3],b[1,8]", TWO),
        ("a=(1,3), b:1x8", TWO),
        ("'a':1x3,\"b\":1x8", TWO),
        ("in:0:1x3,in:1:1x8", {"in:0": [1, 3], "in:1": [1, 8]}),
        ("in:0=1,3 in:1 = 1,8", {"in:0": [1, 3], "in:1": [1, 8]}),
        ("'in:0':1x3,'a, b=1':8", {"in:0": [1, 3], "a, b=1": [8]}),
        ("0=1,3,1=1,8", {"0": [1, 3], "1": [1, 8]}),
        ("x=1,3 x1=1,8", {"x": [1, 3], "x1": [1, 8]}),
        ("x[0]=1 3,onnx::Add_1:2", {"x[0]": [1, 3], "onnx::Add_1": [2]}),
        ("my input=(None, -1, ?)", {"my input": [-1, -1, -1]}),
        ("a=,b=[],c:scalar,d=", {"a": [], "b": [], "c": [], "d": []}),
    ],
)
def test_several_shapes_in_one_flag(typed, expected):
    assert shape_syntax.shapes((typed,)) == expected


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("batch=1,seq=8", {"batch": 1, "seq": 8}),
        ("batch:1 seq:8", {"batch": 1, "seq": 8}),
        ("batch size=1; past + 1=8", {"batch size": 1, "past + 1": 8}),
        ("Max(1, s0)=3,2*n=4", {"Max(1, s0)": 3, "2*n": 4}),
    ],
)
def test_several_axes_in_one_flag(typed, expected):
    assert shape_syntax.axes((typed,)) == expected


def test_shapes_and_axes_in_one_flag_reach_the_model(cli):
    save(parse("(float[n,3] a, float[n,s] b) => (float[n,?] y) { y = Concat<axis=1>(a, b) }"), "m.onnx")
    for flag in (["--input-shape", "a:1x3,b:1x8"], ["--dim", "n=1,s=8"]):
        cli("optimize", "m.onnx", "--no-verify", *flag)
        assert [d.dim_value for d in onnx.load("m.opt.onnx").graph.output[0].type.tensor_type.shape.dim] == [1, 11]


@pytest.mark.parametrize(
    "flags",
    [
        "--max-growth lots",
        "--max-growth 1,5MB",
        "--input-shape image",
        "--input-shape image=1,,8",
        "--input-shape 1,1,8,8",
        "--input-shape a=1xq,b=2",
        "--input-shape a:1x3,a:1x4",
        "--dim batch=1,000",
        "--dim batch=1,seq",
        "--dim batch=-1",
        "--dim batch=1 --dim batch=2",
        "--skip-rule nothing",
        "--lr 0.1",
        "--train --lr nan",
        "--train --steps 0",
        "--train --optimizer adam --momentum 0.9",
        "--no-promote --promote-input bias0",
        "--max-compiles -1",
        "--rtol -1",
        "-q -v",
    ],
)
def test_usage_errors_exit_2_and_write_nothing(cli, flags):
    assert "Error: " in cli("optimize", MODEL, *flags.split(), status=2).stderr
    assert os.listdir() == []


def test_quiet_prints_nothing_and_the_summary_goes_to_stderr(cli):
    result = cli("optimize", SAMPLES / "fixed_point.onnx", "-q")
    assert (result.stdout, result.stderr) == ("", "")
    result = cli("optimize", SAMPLES / "fixed_point.onnx")
    assert ["ConstantOfShape", "1", "0"] in [line.split() for line in result.stderr.splitlines()]
    assert "Compiles: 1 before, 1 after" in result.stderr
    assert all(line.startswith("[") for line in result.stdout.splitlines())


def test_shell_completion():
    environment = os.environ | {
        "_TRACEFOLD_COMPLETE": "bash_complete",
        "COMP_WORDS": "tracefold opt",
        "COMP_CWORD": "1",
    }
    assert shell(env=environment).stdout == "plain,optimize\n"
