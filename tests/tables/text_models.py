"""A tiny tokenizer, with models and sentences for it."""

import csv
import json
from pathlib import Path

import numpy as np

from support import floats, parse

VOCABULARY = '[PAD] [UNK] [CLS] [SEP] the a is very good fine great bad poor awful café film book , ; "'
WORDS = VOCABULARY.split()
LABELS = {"good": "yes", "fine": "yes", "great": "yes", "bad": "no", "poor": "no", "awful": "no"}
ROWS = [
    (f"{start} is {'very ' * (index % 3)}{word}", label)
    for index, start in enumerate(["the film", "a book", "the café , a film ;", 'the " book "'])
    for word, label in LABELS.items()
]


def tokenizer(path="tokenizer.json", **settings):
    special = {name: {"id": name, "ids": [WORDS.index(name)], "tokens": [name]} for name in ("[CLS]", "[SEP]")}
    start, end = ({"SpecialToken": {"id": name, "type_id": 0}} for name in special)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    framing = {"single": [start, first, end], "pair": [start, first, end, second, end], "special_tokens": special}
    description = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "TemplateProcessing", **framing},
        "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": "[UNK]"},
    }
    Path(path).write_text(json.dumps(description | settings), encoding="utf-8")
    return path


def ids(text):
    return [WORDS.index(word) for word in ["[CLS]", *text.split(), "[SEP]"]]


def table(path, rows=ROWS, header=("text", "label"), **dialect):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


def encoder(limit=12):
    """Embeds tokens, their types and up to `limit` positions."""
    graph = """(int64[N,T] input_ids, int64[N,T] attention_mask, int64[N,T] token_type_ids) => (float[N,T,8] hidden) {
        length = Shape<start=1>(input_ids) count = Squeeze(length) order = Range(zero, count, one)
        w = Gather(words, input_ids) t = Gather(types, token_type_ids) p = Gather(positions, order)
        e = Sum(w, t, p) seen = Cast<to=1>(attention_mask) column = Unsqueeze(seen, last) h = Mul(e, column)
        hidden = Tanh(h) }"""
    rows = {"words": len(WORDS), "types": 2, "positions": limit}
    tables = {name: floats(count, 8, seed=count) / 4 for name, count in rows.items()}
    return parse(graph, **tables, zero=0, one=1, last=[-1])


def unmasked_classifier():
    """Takes the mean over all positions, so that padding would change its answer."""
    graph = """(int64[N,T] input_ids) => (float[N,2] logits) {
        e = Gather(words, input_ids) m = ReduceMean<keepdims=0>(e, axis) logits = MatMul(m, w) }"""
    return parse(graph, words=(len(WORDS), 8), w=(8, 2), axis=[1])


def decoder():
    """A language model with positions and a cache, which sums up all that came before."""
    graph = f"""(int64[N,T] input_ids, int64[N,S] attention_mask, int64[N,T] position_ids,
        float[N,1,P,8] "past_key_values.0.key") => (float[N,T,{len(WORDS)}] logits, float[N,1,S,8] "present.0.key") {{
        w = Gather(words, input_ids) p = Gather(positions, position_ids) e = Add(w, p) key = Unsqueeze(e, second)
        "present.0.key" = Concat<axis=2>("past_key_values.0.key", key) keys = Squeeze("present.0.key", second)
        seen = Cast<to=1>(attention_mask) column = Unsqueeze(seen, last) kept = Mul(keys, column)
        sums = CumSum(kept, one) h = Tanh(sums) logits = MatMul(h, out) }}"""
    sizes = {"words": (len(WORDS), 8), "positions": (12, 8), "out": (8, len(WORDS))}
    return parse(graph, **sizes, second=[1], last=[-1], one=1)


def log_softmax(logits):
    return logits - np.log(np.exp(logits.astype(np.float64)).sum(-1, keepdims=True))
