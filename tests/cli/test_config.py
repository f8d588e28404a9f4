"""--config takes the long flags from a TOML file."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from support import floats, parse, save

MODEL = parse(
    "(float[N,S] x, float gain) => (float[N,S] y) { a = Neg(x) b = Neg(a) c = Mul(b, gain) y = Add(c, w) }", w=(1,)
)


def optimized(cli, text, *flags, encoding="utf-8"):
    Path("c.toml").write_text(text, encoding=encoding, newline="")
    cli("optimize", save(MODEL, "m.onnx"), "--config", "c.toml", "-o", "out.onnx", *flags)
    return Path("out.onnx").read_bytes()


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("opset = 21\nfloat16 = true", "--opset 21 --float16"),
        ("fold = false", "--no-fold"),
        ("no-fold = true", "--no-fold"),
        ('skip-op = "Neg"', "--skip-op Neg"),
        ('skip_op = ["Neg", "Mul"]', "--skip-op Neg,Mul"),
        ('dim = "N=2,S=3"', "--dim N=2 --dim S=3"),
        ("[dim]\nN = 2", "--dim N=2"),
        ("input-shape = { x = [2, -1] }", "--input-shape x=2,-1"),
        ("bake = { gain = 0.5 }", "--bake gain=0.5"),
        ('\ufeff# settings\r\nOpset = "21"\r\n', "--opset 21"),
    ],
)
def test_a_file_does_what_its_flags_do(cli, text, flags):
    assert optimized(cli, text) == optimized(cli, "", *flags.split()) != optimized(cli, "")


def test_the_command_line_wins(cli):
    text = 'opset = 21\nfloat16 = true\ndim = "N=2"\noutput = "other.onnx"'
    flags = ["--opset", "20", "--dim", "S=3"]
    assert optimized(cli, text, "--no-float16", *flags) == optimized(cli, "", *flags)
    assert not Path("other.onnx").exists()


@pytest.mark.parametrize(
    ("text", "message", "status"),
    [
        ("opsett = 21", "c.toml: optimize has no option 'opsett'. Did you mean 'opset'", 2),
        ("opset = 21.5", "c.toml: opset: '21.5' is not a valid integer", 2),
        ("opset = [20, 21]", "c.toml: opset: it takes one value", 2),
        ('float16 = "maybe"', "c.toml: float16: 'maybe' is not a valid boolean", 2),
        ('dim = "N"', "c.toml: dim: 'N' is not like NAME=8", 2),
        ("fold = true\nno-fold = true", "c.toml: sets --fold twice", 2),
        ("opset: 21", "c.toml: is not TOML: Expected '=' after a key in a key/value pair (at line 1", 1),
    ],
)
def test_a_wrong_file_is_named_with_the_cause(cli, text, message, status):
    Path("c.toml").write_text(text)
    assert message in " ".join(
        cli("optimize", save(MODEL, "m.onnx"), "--config", "c.toml", status=status).stderr.split()
    )


def test_a_recipe_can_name_all_that_train_needs(cli, report):
    np.savez("d.npz", x=floats(4, 3), target=floats(4, 2))
    Path("c.toml").write_text(
        'data = "d.npz"\noutput = "t.onnx"\nepochs = 3\noptimizer = "adam"\nlr = 1e-2\nopset = 21'
    )
    cli(
        "train",
        save(parse("(float[N,3] x) => (float[N,2] y) { y = MatMul(x, w) }", w=(3, 2)), "m.onnx"),
        "--config",
        "c.toml",
    )
    assert (report("t.report.json")["steps"], report("t.report.json")["optimizer"]) == (3, "adam")
    assert onnx.load("t.onnx").opset_import[0].version == 21
