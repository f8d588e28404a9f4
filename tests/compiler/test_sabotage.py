"""Each pass is checked against a reference that it did not make: a fault put into any of them is caught."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tracefold
from calls import changed, low_rank
from support import FUNCTION, assert_same, floats, parse, run, save
from tracefold import load_feeds
from tracefold.ir import functions
from tracefold.ir.edit import remove_node
from tracefold.ir.graph import Node
from tracefold.program.program import Program
from tracefold.weights.weight import Weight

TEXT = """(float[{n},2,8] x, float gain, float[1] bias) => (float[{n},16] y) {{
    flat = Reshape(x, rows) m = MatMul(flat, w) hidden = Tanh(m) scaled = Mul(hidden, gain) y = Add(scaled, bias) }}"""


def export(batch=2, seed=None):
    base = parse(TEXT.format(n=batch), rows=[batch, 16], w=floats(16, 16) / 4, bias=[0.5])
    return base if seed is None else changed(base, w=low_rank((16, 16), 2, seed))


def swap_an_op(program):
    graph = program.model.graph
    old = next(node for node in graph if node.op_type == "Tanh")
    graph.insert_before(old, [Node("Sin", old.inputs, old.outputs)])
    remove_node(old)


def scale_a_weight(program):
    value = max((each for each in program.model.graph.initializers.values()), key=lambda each: each.weight.size)
    value.weight = Weight.from_array(value.weight.numpy() * 1.5)


def scale_the_feeds_of(index):
    def damage(program):
        for name, binding in program.bindings.items():
            values = list(binding.values)
            if len(values) < 3:  # The variant that failed has left the program.
                return
            values[index] = Weight.from_array(values[index].numpy() * 1.5 + 0.25)
            program.bindings[name] = replace(binding, values=values)

    return damage


@pytest.fixture
def sabotage(monkeypatch):
    """Damage the program after the pass of a given name has run, without a word."""
    run_passes, hits = Program.run, []

    def install(name, damage):
        def wrong(each):
            def run_wrongly(program):
                events = list(each.run(program))
                damage(program)
                hits.append(name)
                return events

            return replace(each, run=run_wrongly) if each.name == name else each

        monkeypatch.setattr(Program, "run", lambda program, passes: run_passes(program, map(wrong, passes)))

    yield install
    assert hits


PASSES = {
    "CutPass": ({"keep_output": "scaled"}, "after the cut"),
    "BakingPass": ({"bake": {"gain": 2}}, "after baking"),
    "DefaultBakingPass": ({"bake_defaults": True}, "after baking the defaults"),
    "OpsetPass": ({"opset": 21}, "at the other opset"),
    "IRVersionPass": ({"ir_version": 9}, "at IR version 9"),
    "DynamicBatchPass": ({"dynamic_batch": True}, "with a dynamic batch"),
    "FunctionInliningPass": ({"train": True}, "verification failed"),
    "HeadPass": ({"train": True, "head": 3}, "under the new head"),
    "LoraPass": ({"train": True, "lora": 2}, "verification failed"),
    "ConstantInsertionPass": ({"insert_constants": True}, "verification failed"),
    "Float16Pass": ({"float16": True}, "in float16"),
    "BlockOpsetPass": ({"weights": "int8"}, "at the other opset"),
    "QuantizationPass": ({"weights": "int8", "atol": 1e9}, "with int8 weights"),
    "BackendPass": ({"backend": "onnxruntime"}, "on onnxruntime"),
    "ShapeWritingPass": ({"write_shapes": True}, "verification failed"),
    "MetadataPass": ({}, "verification failed"),
}


@pytest.mark.parametrize("damage", [swap_an_op, scale_a_weight])
@pytest.mark.parametrize("name", PASSES)
def test_a_pass_that_changes_the_model_fails_its_check(sabotage, name, damage):
    options, message = PASSES[name]
    sabotage(name, damage)
    with pytest.raises(tracefold.CheckError, match=message):
        tracefold.optimize(export(), "out.onnx", **options)
    assert not Path("out.onnx").exists()


def test_a_step_with_another_loss_fails_its_check(sabotage):
    sabotage("ForwardPass", swap_an_op)
    with pytest.raises(tracefold.CheckError, match="the training step gives a loss of"):
        tracefold.optimize(export(), train=True)


def test_baking_another_value_than_was_given_is_caught(sabotage):
    sabotage(
        "BakingPass",
        lambda program: setattr(program.model.graph.initializers["gain"], "weight", Weight.from_array(np.float32(3))),
    )
    with pytest.raises(tracefold.CheckError, match="'gain' does not have the value that was given"):
        tracefold.optimize(export(), bake={"gain": 2})


def test_cutting_at_another_value_than_was_named_is_caught(sabotage):
    def take_the_value_before(program):
        graph = program.model.graph
        wanted, earlier = graph.outputs[0], graph.outputs[0].producer.inputs[0]
        program.model.declared[earlier] = program.model.declared[wanted]
        graph.set_outputs([earlier])
        wanted.rename("unused")
        earlier.rename("scaled")

    sabotage("CutPass", take_the_value_before)
    with pytest.raises(tracefold.CheckError, match="'scaled' is not computed as in the original"):
        tracefold.optimize(export(), keep_output="scaled")


@pytest.mark.parametrize("options", [{}, {"train": True}])
def test_an_inliner_that_drops_attributes_is_caught_in_a_large_model(monkeypatch, options):
    def without_attributes(model, function, call, inline=functions._inline_call):
        for name in list(call.attributes):
            call.remove_attribute(name)
        return inline(model, function, call)

    monkeypatch.setattr(functions, "_inline_call", without_attributes)
    text = f"""(int64[2] ids) => (float[2,256] y) {{ rows = Gather(table, ids) y = local.f<alpha = 0.7>(rows) }}
        {FUNCTION} f <alpha: float = 0.1> (a) => (r) {{ r = LeakyRelu<alpha: float = @alpha>(a) }}"""
    with pytest.raises(tracefold.CheckError, match="verification failed: output 'y' has an error"):
        tracefold.optimize(parse(text, domains=["local"], table=(9000, 256)), **options)


def optimize_both(cli, models, *flags, status=0):
    save(export(), "base.onnx")
    paths = [save(model, f"v{index}.onnx") for index, model in enumerate(models)]
    return cli("optimize", *paths, "-o", "out", "-q", *flags, status=status).stderr


def assert_each_is_right(models):
    for model, entry in zip(models, json.loads(Path("out/report.json").read_text())["models"], strict=True):
        batch = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value
        feed = {"x": floats(batch, 2, 8), "gain": np.array(2, np.float32)}
        feeds = load_feeds(f"out/{entry['feeds']}") if entry["feeds"] else {}
        assert_same(run(model, feed), run(f"out/{entry['output']}", feed | feeds), 1e-5)


@pytest.mark.parametrize("damage", [swap_an_op, scale_a_weight])
@pytest.mark.parametrize(
    ("name", "models", "flags"),
    [
        ("RebasingPass", [export(2, 1), export(2, 2)], ["--base", "base.onnx"]),
        ("SizePromotionPass", [export(2), export(3)], ["--promote-shapes"]),
    ],
)
def test_a_wrong_merge_is_undone(cli, sabotage, name, models, flags, damage):
    sabotage(name, damage)
    assert "a program of its own, as the shared one failed verification" in optimize_both(cli, models, *flags)
    assert_each_is_right(models)


@pytest.mark.parametrize(("name", "flags"), [("ConstantPromotionPass", []), ("FeedFoldingPass", ["--fold-feeds"])])
def test_wrong_feeds_for_the_second_of_several_variants_are_caught(cli, sabotage, name, flags):
    sabotage(name, scale_the_feeds_of(1))
    models = [export(2, seed) for seed in (1, 2, 3)]
    assert "v1.onnx: it has a program of its own" in optimize_both(cli, models, "--promote", *flags)
    assert_each_is_right(models)


def test_wrong_factors_for_the_second_fine_tune_give_it_a_program_of_its_own(cli, sabotage):
    sabotage("CanonicalOrderPass", scale_the_feeds_of(1))
    models = [export(2, seed) for seed in (1, 2, 3)]
    assert "v1.onnx: it has a program of its own" in optimize_both(cli, models, "--base", "base.onnx")
    assert_each_is_right(models)


def test_defaults_that_are_not_the_bases_are_caught(cli, sabotage):
    sabotage("CanonicalOrderPass", scale_the_feeds_of(-1))
    flags = ["--base", "base.onnx", "--feeds-format", "adapter"]
    assert "with its defaults" in optimize_both(cli, [export(2, 1), export(2, 2)], *flags)


def take_another_position(program):
    start = next(node for node in program.model.graph if node.op_type == "Slice").inputs[1]
    start.weight = Weight.from_array([-2])


@pytest.mark.parametrize("damage", [swap_an_op, scale_a_weight, take_another_position])
def test_logits_that_are_not_the_originals_last_are_caught(sabotage, damage):
    sabotage("LastTokenPass", damage)
    model = parse("(float[N,T,4] x) => (float[N,T,9] y) { hidden = Tanh(x) y = MatMul(hidden, w) }", w=(4, 9))
    with pytest.raises(tracefold.CheckError, match="with --last-token"):
        tracefold.optimize(model, last_token=True)
