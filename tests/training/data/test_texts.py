"""Training and evaluating on texts: tokens, padding, classes by name, and the inputs that a decoder needs."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracefold
from support import run, save
from text_models import ROWS, decoder, encoder, ids, log_softmax, table, tokenizer, unmasked_classifier
from tracefold import TracefoldError

HEAD = {"head": "auto", "pool": "mean"}


def train(model, data, **options):
    return tracefold.train(model, data, tokenizer=tokenizer(), **options)


def evaluate(model, data, **options):
    return tracefold.evaluate(model, data, tokenizer=tokenizer(), **options)


def names_in(model):
    return json.loads({each.key: each.value for each in model.metadata_props}.get("id2label", "null"))


def logits_alone(model, tokens):
    tokens = np.array([tokens])
    feed = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    feed |= {"position_ids": np.arange(tokens.size)[None], "past_key_values.0.key": np.zeros((1, 1, 0, 8), "f")}
    return run(model, {info.name: feed[info.name] for info in model.graph.input})[0][0]


def test_one_command_learns_a_table_and_names_the_classes(cli):
    data = ["--data", table("t.csv"), "--tokenizer", tokenizer()]
    flags = ["--head", "auto", "--pool", "mean", "--batch-size", 4, "--validation", "25%"]
    summary = cli("train", save(encoder(), "m.onnx"), *data, *flags, "-o", "t.onnx").stderr
    assert "Picked for this model and data: --optimizer adamw" in summary
    assert "18 in batches of 4, and 6 for validation" in summary
    assert names_in(onnx.load("t.onnx")) == {"0": "no", "1": "yes"}
    figures = json.loads(cli("evaluate", "t.onnx", *data, "--json").stdout)
    assert (figures["examples"], figures["classes"]) == (24, ["no", "yes"])
    assert figures["accuracy"] > 0.8


@pytest.mark.parametrize("model", [encoder, unmasked_classifier])
def test_batches_give_what_each_text_gives_alone(model):
    tuned = train(model(), table("t.csv"), epochs=1, **(HEAD if model is encoder else {})).model
    true = np.array([label == "yes" for _, label in ROWS], int)
    scores = log_softmax(np.array([logits_alone(tuned, ids(text)) for text, _ in ROWS]))
    figures = evaluate(tuned, "t.csv")
    assert figures["loss"] == pytest.approx(-scores[range(24), true].mean(), 1e-5)
    assert figures["confusion"] == np.histogram2d(true, scores.argmax(1), 2, [[0, 2]] * 2)[0].tolist()
    assert train(tuned, "t.csv", validation="t.csv", lr=0).report["epochs"][0]["validation_loss"] == pytest.approx(
        figures["loss"], 1e-5
    )


@pytest.mark.parametrize(("limit", "options", "kept"), [(12, {}, 12), (7, {}, 7), (12, {"max_length": 5}, 5)])
def test_a_long_text_is_cut_before_its_closing_token(limit, options, kept):
    tuned, text = train(encoder(limit), table("t.csv"), epochs=1, **HEAD).model, "the film is very good ; " * 9
    figures = evaluate(tuned, table("long.csv", [(text, "no")]), **options)
    assert figures["notes"] == [f"1 of the texts in long.csv are longer than {kept} tokens, and are cut there"]
    cut = [*ids(text)[: kept - 1], ids(text)[-1]]
    assert figures["loss"] == pytest.approx(-log_softmax(logits_alone(tuned, cut))[0], 1e-5)


def test_the_padding_and_truncation_in_a_tokenizer_file_have_no_effect():
    cuts = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    path, model = tokenizer("cuts.json", truncation=cuts), unmasked_classifier()
    assert tracefold.evaluate(model, table("t.csv"), tokenizer=path) == evaluate(model, "t.csv")


def test_a_later_run_reads_the_names_from_the_model():
    tuned = train(encoder(), table("t.csv"), epochs=1, **HEAD).model
    only_yes = table("yes.csv", [(text, "Yes") for text, _ in ROWS])
    assert evaluate(tuned, only_yes)["confusion"][0] == [0, 0]
    assert names_in(train(tuned, only_yes, epochs=1).model) == names_in(tuned)
    assert names_in(tracefold.optimize(tuned).model) == names_in(tuned)
    with pytest.raises(TracefoldError, match=r"line 3: the label 'yess' is none of .* Did you mean 'yes'"):
        evaluate(tuned, table("typo.csv", [("good", "yes"), ("good", "yess")]))


def test_a_new_head_does_not_keep_the_old_names():
    tuned = train(encoder(), table("t.csv"), epochs=1, **HEAD).model
    numbered = table("n.csv", [(text, index % 2) for index, (text, _) in enumerate(ROWS)])
    assert names_in(train(tuned, numbered, head=2, epochs=1).model) is None
    assert names_in(tracefold.optimize(tuned, train=True, head=3).model) is None


@pytest.mark.parametrize(
    ("labels", "names"),
    [(["1", "0", "2.0"], []), (["10", "2", "1"], ["1", "2", "10"]), (["-1", "1"], ["-1", "1"])],
)
def test_numbers_are_indices_if_they_can_be_and_else_names(labels, names):
    rows = [(text, labels[index % len(labels)]) for index, (text, _) in enumerate(ROWS)]
    assert train(encoder(), table("t.csv", rows), epochs=1, **HEAD).report["classes"] == names


def test_a_number_is_predicted_by_a_head_of_one():
    data = table("t.csv", [(text, len(text) / 20) for text, _ in ROWS])
    first, *_, last = train(encoder(), data, head=1, pool="mean").report["epochs"]
    assert last["loss"] < first["loss"] / 2
    with pytest.raises(TracefoldError, match="To predict a number, pass --head 1"):
        train(encoder(), data, **HEAD)


@pytest.mark.parametrize(
    ("labels", "warning"),
    [
        (["yes", "no", "Yes"], "'yes' and 'Yes' (t.csv, line 4) are two classes"),
        (["0", "1", "n/a"], "'n/a' (t.csv, line 4) is a class of its own, though the others are numbers"),
        (["yes", "no"] * 30 + ["yse"], "'yse' (t.csv, line 62) is a class of its own, though it stands only once"),
    ],
)
def test_a_label_that_looks_like_a_slip_gets_a_warning(labels, warning):
    [note] = train(encoder(), table("t.csv", [("good", label) for label in labels]), epochs=1, **HEAD).report["notes"]
    assert warning in note


@pytest.mark.parametrize("options", [{}, {"lora": 2}])
def test_a_decoder_with_a_cache_learns_plain_text(options):
    Path("t.txt").write_text("\n".join(text for text, _ in ROWS), encoding="utf-8")
    model, texts = decoder(), [ids(text) for text, _ in ROWS]
    scores = [log_softmax(logits_alone(model, text))[range(len(text) - 1), text[1:]] for text in texts]
    loss = -np.concatenate(scores).mean()
    assert evaluate(model, "t.txt")["perplexity"] == pytest.approx(np.exp(loss), 1e-4)
    result = train(model, "t.txt", **options)
    assert result.report["losses"][0] == pytest.approx(loss, 1e-5)
    assert evaluate(result.model, "t.txt")["loss"] < loss
    assert (result.model.graph.input, result.model.graph.output) == (model.graph.input, model.graph.output)


def test_arrays_as_a_tokenizer_gives_them():
    tokens = np.array([ids("the film is good"), ids("a book is bad")])
    arrays = {"input_ids": tokens, "labels": np.array(["yes", "no"]), "length": np.array([6, 6])}
    report = tracefold.train(encoder(), arrays, epochs=1, **HEAD).report
    assert (report["classes"], report["made_inputs"]) == (["no", "yes"], ["attention_mask", "token_type_ids"])
    assert report["notes"] == ["the model does not take 'length', which is ignored"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": None, **HEAD}, "Pass the model's own with --tokenizer"),
        ({"tokenizer": "t.csv", **HEAD}, "t.csv: is not a tokenizer"),
        ({}, "--head auto --pool mean"),
        ({"label_column": "stars", **HEAD}, "no column called 'stars'"),
    ],
)
def test_an_error_names_what_is_missing(options, message):
    with pytest.raises(TracefoldError, match=message):
        tracefold.train(encoder(), table("t.csv"), **({"tokenizer": tokenizer()} | options))


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(TracefoldError, match=r"tracefold\[data\]"):
        train(encoder(), table("t.csv"), **HEAD)
