"""Deliberately wrong models. Each is one small edit of a base model, with an input that shows the difference."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from base_models import (
    CNN,
    DECODER,
    DETECTOR,
    ENCODER,
    MERGED,
    SAMPLER,
    VOICE,
    Feeds,
    Source,
    anchors,
    images,
    merged_step,
    normal,
    rows,
    sentences,
    sound,
    step,
)


@dataclass(frozen=True)
class Mutant:
    name: str
    base: Source
    wrong: Source
    witness: Feeds


def redefine(name: str, base: Source, value: str, nodes: str, witness: Feeds) -> Mutant:
    """Compute a value with other nodes. They may read `old`, which is what the value was."""
    [node] = re.finditer(rf"\b{value} = (\w+(<[^>]*>)?\([^()]*\))", base.text)
    if re.search(r"\bold\b", nodes):
        nodes = f"old = {node[1]} {nodes}"
    text = base.text[: node.start()] + nodes + base.text[node.end() :]
    return Mutant(name, base, Source(text, base.weights), witness)


def apply(name: str, base: Source, value: str, call: str, witness: Feeds) -> Mutant:
    """Compute a value with one other node."""
    return redefine(name, base, value, f"{value} = {call}", witness)


def respell(name: str, base: Source, old: str, new: str, witness: Feeds) -> Mutant:
    return Mutant(name, base, Source(base.text.replace(old, new), base.weights), witness)


def spoil_row(name: str, base: Source, table: str, row: int, witness: Feeds) -> Mutant:
    spoiled = base.weights[table].copy()
    spoiled[row] = 0
    return Mutant(name, base, Source(base.text, {**base.weights, table: spoiled}), witness)


def cut_table(name: str, base: Source, table: str, length: int, witness: Feeds) -> Mutant:
    return Mutant(name, base, Source(base.text, {**base.weights, table: base.weights[table][:length]}), witness)


def wrong_everywhere() -> list[Mutant]:
    tanh_gelu = """cube = Pow(pre0, `3.0`)  bend = Mul(cube, `0.044715`)  bent = Add(pre0, bend)
        inner = Mul(bent, `0.7978846`)  erf0 = Tanh(inner)"""
    quick_gelu = "steep = Mul(pre0, `1.702`)  soft = Sigmoid(steep)  gelu0 = Mul(pre0, soft)"
    half = "half = Cast<to=10>(old)  mid0 = Cast<to=1>(half)"
    return [
        apply("softmax over the wrong axis", ENCODER, "attention1", "Softmax<axis=2>(masked1)", sentences()),
        apply("a lost bias", ENCODER, "pre1", "Identity(up1)", sentences()),
        apply("epsilon 1e-5 for 1e-12", ENCODER, "h0", "LayerNormalization(embedded, gain, shift)", sentences()),
        redefine("GELU by tanh", ENCODER, "erf0", tanh_gelu, sentences()),
        redefine("GELU by sigmoid", ENCODER, "gelu0", quick_gelu, sentences()),
        redefine("one value rounded to float16", ENCODER, "mid0", half, sentences()),
        apply("an output 0.1% too large", ENCODER, "hidden", "Mul(h2, `1.001`)", sentences()),
        apply("attention scaled 1% off", ENCODER, "root", "Add(old, `0.028`)", sentences()),
        apply("keys returned as values", DECODER, "present_value", "Identity(keys)", step()),
        respell("a batch norm's epsilon 1e-3", CNN, "BatchNormalization", "BatchNormalization<epsilon=1e-3>", images()),
        respell("padding on one side", CNN, "[1,1,1,1]>(small", "[2,2,0,0]>(small", images()),
        apply("scores 1% low beside boxes in pixels", DETECTOR, "scores", "Mul(old, `0.99`)", anchors()),
        apply("boxes half a pixel off", DETECTOR, "boxes", "Add(old, `0.5`)", anchors()),
        apply("logits halved beside a -1e9", DETECTOR, "open", "Mul(old, `0.5`)", anchors()),
    ]


def wrong_for_some_masks() -> list[Mutant]:
    ones = [1, 1, 1, 1, 1, 1]
    right = sentences(mask=[ones, [1, 1, 1, 0, 0, 0]])
    left = sentences(mask=[ones, [0, 0, 1, 1, 1, 1]])
    holed = sentences(mask=[ones, [1, 1, 0, 0, 1, 1]])
    empty = sentences(mask=[ones, [0, 0, 0, 0, 0, 0]])
    before = "after = CumSum<reverse=1>(old, `1`)  mask = Min(after, `1.0`)"
    behind = "seen = CumSum(old, `1`)  mask = Min(seen, `1.0`)"
    between = "seen = CumSum(old, `1`)  after = CumSum<reverse=1>(old, `1`)  mask = Min(seen, after, `1.0`)"
    first_row = "first = Slice(old, `[0]`, `[1]`)  mask = Expand(first, sizes)"
    counted = "seen = CumSum<exclusive=1>(attention_mask, `1`)  places = Gather(position_table, seen)"
    return [
        apply("one layer ignores the mask", ENCODER, "masked1", "Identity(scaled1)", right),
        redefine("left padding ignored", ENCODER, "mask", before, left),
        redefine("right padding ignored", ENCODER, "mask", behind, right),
        redefine("holes in the mask ignored", ENCODER, "mask", between, holed),
        redefine("the first row's mask for all", ENCODER, "mask", first_row, right),
        redefine("positions counted from the mask", ENCODER, "places", counted, left),
        apply("a weak mask", ENCODER, "penalty", "Mul(padding, `-8.0`)", right),
        apply("NaN for a wholly masked row", ENCODER, "divisor", "Identity(count)", empty),
        apply("a decoder ignores padding", DECODER, "wide", "Or(old, `True`)", step(padded=2)),
    ]


def wrong_for_some_sizes() -> list[Mutant]:
    square = """side = Shape<start=2, end=3>(leaky)  area = Mul(side, side)  divisor = Cast<to=1>(area)
        sum = ReduceSum(leaky, `[2,3]`)  pool = Div(sum, divisor)"""
    window = "oldest = Sub(rows, `64`)  near = Greater(all, oldest)  causal = And(old, near)"
    one_new = "single = Equal(length, `1`)  before = Sub(old, `1`)  positions = Where(single, before, old)"
    many_rows = "row_count = Shape<end=1>(old)  many = Greater(row_count, `4`)  classes = Where(many, b3, old)"
    eights = """rest = Mod(length, `8`)  whole = Equal(rest, `0`)  penalty = Where(whole, `0.0`, old)"""
    eight_padded = sentences(1, 8, mask=[[1, 1, 1, 1, 1, 0, 0, 0]])
    return [
        apply("a batch of 1 baked in", CNN, "flat", "Reshape(pool, `[1,16]`)", images()),
        apply("a batch of 2 baked in", ENCODER, "joined1", "Reshape(back1, `[2,-1,32]`)", sentences(3)),
        apply("Squeeze drops a batch of 1", CNN, "features", "Squeeze(pool)", images(1)),
        redefine("wrong past a batch of 4", CNN, "classes", many_rows, images(8)),
        cut_table("a position table cut to 64", ENCODER, "position_table", 64, sentences(1, 100)),
        cut_table("a position table one row short", ENCODER, "position_table", 127, sentences(1, 128)),
        apply("positions clamped at 100", ENCODER, "positions", "Min(old, `100`)", sentences(1, 120)),
        redefine("no mask at lengths that 8 divides", ENCODER, "penalty", eights, eight_padded),
        respell("wrong for odd sizes", CNN, "ceil_mode=1", "ceil_mode=0", images(2, 7, 7)),
        redefine("wrong unless square", CNN, "pool", square, images(2, 8, 12)),
        apply("images cropped at 128", CNN, "active", "Slice(old, `[0,0]`, `[128,128]`, `[2,3]`)", images(1, 224, 224)),
        apply("wrong for an empty past", DECODER, "positions", "Max(old, `1`)", step(past=0)),
        apply("positions ignore the past", DECODER, "positions", "Range(`0`, length, `1`)", step()),
        apply("not causal: right for one new token", DECODER, "causal", "Or(old, `True`)", step()),
        redefine("wrong for one new token", DECODER, "positions", one_new, step(length=1)),
        redefine("a window of 64 tokens", DECODER, "causal", window, step(past=100)),
        cut_table("a decoder's positions cut to 200", DECODER, "position_table", 200, step(past=220)),
        apply("only 300 anchors labelled", DETECTOR, "labels", "Slice(old, `[0]`, `[300]`, `[1]`)", anchors(400)),
    ]


def wrong_in_one_branch() -> list[Mutant]:
    return [
        apply("wrong at 16 kHz", VOICE, "power16", "Abs(bands16)", sound()),
        apply("wrong at 8 kHz", VOICE, "power8", "Relu(bands8)", sound(rate=8000)),
        apply("always 8 kHz", VOICE, "wideband", "Less(sr, `0`)", sound()),
        apply("48 kHz taken for 16 kHz", VOICE, "wideband", "GreaterOrEqual(sr, `16000`)", sound(rate=48000)),
        respell("wrong for short audio", VOICE, '"edge"', '"constant"', sound(100)),
        apply("wrong for long audio", VOICE, "trimmed", "Slice(audio, `[0]`, `[256]`, `[1]`)", sound()),
        apply("a threshold off by one", VOICE, "short", "LessOrEqual(length, `256`)", sound(256)),
        apply("wrong with the cache", MERGED, "later_values", "Concat<axis=2>(later_vh, past_value)", merged_step(4)),
        apply("wrong without the cache", MERGED, "first_causal", "Or(old, `True`)", merged_step(0)),
        apply("padding ignored with the cache", MERGED, "later_wide", "Or(old, `True`)", merged_step(4, padded=2)),
    ]


def wrong_for_some_values() -> list[Mutant]:
    clamped = "ids = Min(input_ids, `511`)  words = Gather(word_table, ids)"
    special = "hit = Equal(input_ids, `103`)  ids = Where(hit, `0`, input_ids)  words = Gather(word_table, ids)"
    clipped = "tame = Clip(x, `-10.0`, `10.0`)  raw = MatMul(tame, score_head)"
    positive = "plus = Relu(image)  conv = Conv<pads=[1,1,1,1]>(plus, w1, b1)"
    unstable = "powers = Exp(cooled)  sum = ReduceSum(powers, `[1]`)  probabilities = Div(powers, sum)"
    warm = rows(temperature=np.array([2], np.float32))
    return [
        spoil_row("a table's last row", ENCODER, "word_table", 999, sentences(token=999)),
        spoil_row("a table's first row", ENCODER, "word_table", 0, sentences(token=0)),
        spoil_row("a row in a table's middle", ENCODER, "word_table", 617, sentences(token=617)),
        spoil_row("the second token type", ENCODER, "type_table", 1, sentences()),
        redefine("ids clamped at 511", ENCODER, "words", clamped, sentences(token=800)),
        redefine("one id replaced", ENCODER, "words", special, sentences(token=103)),
        apply("Relu for Relu6", CNN, "active", "Relu(normed)", images(scale=20)),
        redefine("inputs clipped at 10", DETECTOR, "raw", clipped, anchors(scale=10)),
        redefine("negative inputs lost", CNN, "conv", positive, images()),
        redefine("a softmax that overflows", SAMPLER, "probabilities", unstable, {"x": normal(2, 16, scale=100)}),
        apply("an overridden temperature ignored", SAMPLER, "cooled", "Identity(boosted)", warm),
        apply("an overridden bias ignored", SAMPLER, "boosted", "Identity(raw)", rows(boost=normal(12))),
        spoil_row("another default", SAMPLER, "temperature", 0, rows()),
        apply("the state ignored", VOICE, "sum", "Identity(energy)", sound()),
    ]


def wrong_interfaces() -> list[Mutant]:
    first, second = "float[batch,10] classes", "float[batch,16] features"
    narrow = redefine("", DETECTOR, "labels", "labels = Cast<to=6>(old)", anchors()).wrong
    narrow = Source(narrow.text.replace("int64[batch,anchors]", "int32[batch,anchors]"), narrow.weights)
    no_default = Source(SAMPLER.text, {name: SAMPLER.weights[name] for name in ("w", "boost")})
    return [
        respell("an input renamed", CNN, "image", "pixels", images()),
        respell("an output renamed", CNN, "classes", "scores", images()),
        respell("an output dropped", CNN, f", {second}", "", images()),
        respell("outputs in another order", CNN, f"{first}, {second}", f"{second}, {first}", images()),
        respell("a dynamic axis declared fixed", CNN, "batch", "1", images()),
        respell("an input of another type", ENCODER, "int64[batch,seq] token", "int32[batch,seq] token", sentences()),
        Mutant("an output of another type", DETECTOR, narrow, anchors()),
        respell("a default that cannot be overridden", SAMPLER, ", float[12] boost", "", rows(boost=normal(12))),
        Mutant("a default lost", SAMPLER, no_default, rows()),
    ]


def mutants() -> dict[str, list[Mutant]]:
    return {
        "wrong everywhere": wrong_everywhere(),
        "wrong for some masks": wrong_for_some_masks(),
        "wrong for some sizes": wrong_for_some_sizes(),
        "wrong in one branch": wrong_in_one_branch(),
        "wrong for some values": wrong_for_some_values(),
        "another interface": wrong_interfaces(),
    }
