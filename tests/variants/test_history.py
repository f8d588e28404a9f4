import json
import os
import sqlite3
import subprocess
import zlib
from contextlib import closing
from pathlib import Path

import onnx
import pytest

import tracefold
from support import COMMAND, FUNCTION, entry, floats, layer, nodes_of, parse, run, save
from tracefold.history.database import StoredHistory


def step(model, **options):
    return tracefold.optimize(model, history="h.db", verify=False, **options)


def test_eight_runs_compile_three_times(cli, report):
    for i in range(8):
        cli("optimize", save(layer(w=i + 1, b=max(i - 2, 0) + 0.5), f"v{i}.onnx"), "--history", "h.db")
    reports = [report(f"v{i}.opt.report.json") for i in range(8)]
    assert [r["compiles"]["after"] for r in reports] == [1, 1, 0, 1, 0, 0, 0, 0]
    assert len({Path(f"v{i}.opt.onnx").read_bytes() for i in range(8)}) == 3
    assert reports[3]["models"][0]["reason"] == "`b` changed from 0.5 to 1.5 and is now an input"
    [structure] = json.loads(cli("history", "show", "h.db", "--json").stdout)["structures"]
    assert (structure["models"], structure["promoted"], len(structure["programs"])) == (8, ["w", "b"], 3)
    assert "promoted: w, b" in cli("history", "show", "h.db").stdout
    cli("history", "clear", "h.db")
    assert cli("history", "show", "h.db").stdout == "The history is empty.\n"
    assert entry(step(layer()))["promoted"] == []


def test_the_count_equals_the_sessions_really_created(sessions_created):
    models = [layer(w=i % 3, b=i // 5, alpha=0.1 + i % 2) for i in range(12)]
    reported = sum(step(model).report["compiles"]["after"] for model in models)
    cache = tracefold.TraceCache()
    for model in models:
        cache.run(model, {"x": floats(2, 3)})
    assert reported == cache.compiles == len(sessions_created) == 6


def test_one_program_is_one_file_whatever_the_node_order():
    step(layer(w=1))
    shuffled = layer(w=3)
    shuffled.graph.node.insert(0, shuffled.graph.node.pop(2))
    shuffled.graph.initializer.reverse()
    assert step(layer(w=2)).model.SerializeToString() == step(shuffled).model.SerializeToString()


def test_the_history_holds_no_weights():
    model = layer()
    model.graph.initializer[0].raw_data = floats(3).tobytes()
    step(model)
    with closing(sqlite3.connect("h.db")) as database:
        [(outline,)] = database.execute("SELECT outline FROM structures")
    name, _, dims, _, digest, preview = json.loads(zlib.decompress(outline))["constants"][0]
    assert (name, dims, len(digest), preview) == ("w", [3], 32, "")


def test_a_failed_check_records_nothing_so_a_retry_fails_too():
    step(layer())
    before = Path("h.db").read_bytes()
    for _ in range(2):
        with pytest.raises(tracefold.CheckError, match="`w` changed and is now an input"):
            step(layer(w=2), max_compiles=0)
    assert Path("h.db").read_bytes() == before


def test_the_variable_names_the_file_but_promotes_nothing(cli, monkeypatch):
    monkeypatch.setenv("TRACEFOLD_HISTORY", "cache/h.db")
    cli("optimize", save(layer(), "a.onnx"))
    assert not os.path.exists("cache")
    cli("optimize", "a.onnx", "--promote")
    cli("optimize", save(layer(w=2), "b.onnx"), "--promote")
    assert os.path.exists("b.opt.feeds.npz")


def test_no_promote_only_counts():
    results = [step(layer(w=w), promote=False) for w in (1, 2, 1)]
    assert [(r.report["compiles"]["after"], r.feeds) for r in results] == [(1, {}), (1, {}), (0, {})]


def foreign():
    with closing(sqlite3.connect("h.db")) as database:
        database.execute("CREATE TABLE notes (text)")


def newer():
    step(layer())
    with closing(sqlite3.connect("h.db")) as database:
        database.execute("PRAGMA user_version = 99")


def corrupt(damage):
    def make():
        step(layer())
        Path("h.db").write_bytes(damage(Path("h.db").read_bytes()))

    return make


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Path("h.db").write_text("notes"), "is not a tracefold history"),
        (foreign, "is not a tracefold history"),
        (newer, "from a newer tracefold"),
        (corrupt(lambda data: data[:6000]), "is corrupt"),
        (corrupt(lambda data: data[:4096] + b"\xff" * (len(data) - 4096)), "is corrupt"),
    ],
)
def test_a_bad_history_is_refused_and_left_untouched(cli, make, message):
    make()
    before = Path("h.db").read_bytes()
    for command in (["optimize", save(layer(), "m.onnx"), "--history"], ["history", "show"], ["history", "clear"]):
        assert message in cli(*command, "h.db", status=1).stderr
    assert (Path("h.db").read_bytes(), sorted(os.listdir())) == (before, ["h.db", "m.onnx"])


def test_a_decision_that_another_run_overtook_is_made_again(monkeypatch):
    locked = StoredHistory.locked

    def overtaken(self, limits):
        monkeypatch.setattr(StoredHistory, "locked", locked)
        step(layer(w=5))
        return locked(self)

    monkeypatch.setattr(StoredHistory, "locked", overtaken)
    result = step(layer(w=2), output="out.onnx")
    assert list(result.feeds) == ["w"]
    assert run("out.onnx", {"x": floats(2, 3), **result.feeds})[0].shape == (6, 2)


def test_eight_parallel_processes_lose_nothing(cli, report):
    paths = [save(layer(w=i + 2, alpha=0.1 + i % 2), f"v{i}.onnx") for i in range(8)]
    runs = [subprocess.Popen([*COMMAND, "optimize", path, "--history", "h.db", "-q", "--no-verify"]) for path in paths]
    assert [process.wait() for process in runs] == [0] * 8
    structures = json.loads(cli("history", "show", "h.db", "--json").stdout)["structures"]
    assert [(s["models"], s["promoted"], len(s["programs"])) for s in structures] == [(4, ["w"], 2)] * 2
    assert sum(report(f"v{i}.opt.report.json")["compiles"]["after"] for i in range(8)) == 4


def exported(night, w=1.0):
    """A model on each of whose parts the exporter has noted something that differs from night to night."""
    text = f"""(float[2] x, bool p) => (float[2] y) <float[2] m> {{ m = Mul(x, w) y = If(p) <
        then_branch = a () => (float[2] s) {{ s = Elu<alpha=0.5>(m) }},
        else_branch = b () => (float[2] d) {{ d = local.F(m) }}> }} {FUNCTION} F (u) => (r) {{ r = Add(u, u) }}"""
    model = parse(text, domains=["local"], w=[w, 3.0])
    model.producer_name, model.producer_version = "exporter", f"2.{night}"
    onnx.helper.set_model_props(model, {"labels": "cat"})
    model.graph.node[0].metadata_props.add(key="layer_ann", value="gpu")
    graph, [function] = model.graph, model.functions
    branch = graph.node[1].attribute[0].g
    parts = [graph, branch, function, *nodes_of(graph), *function.node, *graph.initializer]
    for part in (*parts, *graph.input, *graph.output, *graph.value_info, *branch.output):
        part.doc_string = f"line {night}"
        part.metadata_props.add(key="stack_trace", value=f"line {night}")
    branch.node[0].attribute[0].doc_string = f"line {night}"
    return model


@pytest.mark.parametrize("options", [{}, {"fold": False}, {"promote": False}, {"promote_input": "w"}])
def test_a_hit_gives_the_same_bytes_when_the_exporters_notes_moved(options):
    first, second = (step(exported(night), **options) for night in (1, 2))
    assert (second.report["compiles"]["after"], entry(second)["notes"]) == (0, [])
    assert first.model.SerializeToString() == second.model.SerializeToString()
    assert (second.model.metadata_props[0].value, entry(second)["producer"]) == ("cat", "exporter 2.2")
    assert [note.value for note in second.model.graph.node[0].metadata_props] == ["gpu"]


def test_a_step_is_the_same_bytes_too():
    steps = []
    for night in (1, 2):
        model = parse("(float[N,2] x) => (float[N,2] y) { y = MatMul(x, w) }", w=floats(2, 2, seed=night))
        model.graph.node[0].doc_string = f"line {night}"
        steps.append(step(model, train=True).step.SerializeToString())
    assert steps[0] == steps[1]


def test_without_a_history_the_exporters_notes_stay():
    assert tracefold.optimize(exported(1), verify=False).model.graph.node[0].doc_string == "line 1"


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.metadata_props.add(key="date", value="today"),
        lambda model: setattr(model.graph.node[0], "name", "renamed"),
        lambda model: model.graph.ClearField("value_info"),
    ],
)
def test_a_hit_that_cannot_be_the_same_bytes_says_so(change):
    first, changed = step(exported(1)), exported(2)
    change(changed)
    second = step(changed)
    assert second.model != first.model
    assert second.model.metadata_props == changed.metadata_props
    assert second.report["compiles"]["after"] == 0
    assert "a cache that is keyed on its bytes will miss" in entry(second)["notes"][0]
    assert entry(step(changed))["notes"] == entry(step(exported(3)))["notes"] == []


@pytest.mark.parametrize("text", [b"CREATE TABLE programs", b"ON structures (frame)", b"first model", b"{}"])
def test_a_byte_that_is_not_utf8_is_a_clear_error(cli, text):
    cli("optimize", save(layer(), "m.onnx"), "--history", "h.db", "--no-verify")
    Path("h.db").write_bytes(Path("h.db").read_bytes().replace(text, b"\xff" + text[1:], 1))
    assert "the history is corrupt" in cli("history", "show", "h.db", status=1).stderr
