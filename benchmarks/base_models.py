"""Small models of common families, which the verification benchmark makes wrong, and inputs for them.

They are in ONNX's text syntax, with one addition: a Python literal in backticks stands for a constant.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx

Array = npt.NDArray[Any]
Feeds = dict[str, Array]


@dataclass(frozen=True)
class Source:
    text: str
    weights: Mapping[str, Array]

    def build(self) -> onnx.ModelProto:
        words = set(re.findall(r"\w+", self.text))
        arrays = {name: array for name, array in self.weights.items() if name in words}

        def name_constant(match: re.Match[str]) -> str:
            name = "k_" + re.sub(r"\W", "_", match[1].replace("-", "m"))
            array = np.array(ast.literal_eval(match[1]))
            if array.dtype == np.float64:
                array = array.astype(np.float32)
            arrays[name] = array
            return name

        text = re.sub(r"`([^`]+)`", name_constant, self.text)
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
        onnx.checker.check_model(model)
        return model


def normal(*shape: int, scale: float = 1.0, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)


def _weights(scale: float, **shapes: tuple[int, ...]) -> dict[str, Array]:
    """Each weight is seeded by its name."""
    return {name: normal(*shape, scale=scale, seed=int.from_bytes(name.encode())) for name, shape in shapes.items()}


def _encoder_layer(n: int) -> str:
    return f"""
        q{n} = MatMul(h{n}, wq{n})  k{n} = MatMul(h{n}, wk{n})  v{n} = MatMul(h{n}, wv{n})
        qs{n} = Reshape(q{n}, `[0,0,4,8]`)  qh{n} = Transpose<perm=[0,2,1,3]>(qs{n})
        ks{n} = Reshape(k{n}, `[0,0,4,8]`)  kh{n} = Transpose<perm=[0,2,3,1]>(ks{n})
        vs{n} = Reshape(v{n}, `[0,0,4,8]`)  vh{n} = Transpose<perm=[0,2,1,3]>(vs{n})
        dots{n} = MatMul(qh{n}, kh{n})  scaled{n} = Div(dots{n}, root)  masked{n} = Add(scaled{n}, penalty)
        attention{n} = Softmax<axis=3>(masked{n})  mixed{n} = MatMul(attention{n}, vh{n})
        back{n} = Transpose<perm=[0,2,1,3]>(mixed{n})  joined{n} = Reshape(back{n}, `[0,0,32]`)
        sum{n} = Add(joined{n}, h{n})  mid{n} = LayerNormalization<epsilon=1e-12>(sum{n}, gain, shift)
        up{n} = MatMul(mid{n}, wu{n})  pre{n} = Add(up{n}, bu{n})
        arg{n} = Div(pre{n}, `1.4142135`)  erf{n} = Erf(arg{n})  gate{n} = Add(erf{n}, `1.0`)
        gated{n} = Mul(pre{n}, gate{n})  gelu{n} = Mul(gated{n}, `0.5`)
        down{n} = MatMul(gelu{n}, wd{n})  total{n} = Add(down{n}, mid{n})
        h{n + 1} = LayerNormalization<epsilon=1e-12>(total{n}, gain, shift)"""


def _encoder() -> Source:
    text = f"""encoder (int64[batch,seq] input_ids, int64[batch,seq] attention_mask, int64[batch,seq] token_type_ids)
        => (float[batch,seq,32] hidden, float[batch,32] pooled) {{
        sizes = Shape(input_ids)  length = Gather(sizes, `1`)  positions = Range(`0`, length, `1`)
        words = Gather(word_table, input_ids)  types = Gather(type_table, token_type_ids)
        places = Gather(position_table, positions)  typed = Add(words, types)  embedded = Add(typed, places)
        h0 = LayerNormalization<epsilon=1e-12>(embedded, gain, shift)
        mask = Cast<to=1>(attention_mask)  wide = Unsqueeze(mask, `[1,2]`)  padding = Sub(`1.0`, wide)
        penalty = Mul(padding, `-10000.0`)  root = Sqrt(`8.0`)
        {_encoder_layer(0)} {_encoder_layer(1)}
        hidden = Identity(h2)  column = Unsqueeze(mask, `[2]`)  kept = Mul(h2, column)
        summed = ReduceSum<keepdims=0>(kept, `[1]`)  count = ReduceSum<keepdims=0>(column, `[1]`)
        divisor = Max(count, `1e-9`)  pooled = Div(summed, divisor) }}"""
    weights = _weights(0.02, word_table=(1000, 32), type_table=(2, 32), position_table=(128, 32))
    weights |= _weights(0.2, shift=(32,))
    weights["gain"] = 1 + normal(32, scale=0.1)
    for n in range(2):
        shapes = {"wq": (32, 32), "wk": (32, 32), "wv": (32, 32), "wu": (32, 64), "bu": (64,), "wd": (64, 32)}
        weights |= _weights(0.2, **{f"{name}{n}": shape for name, shape in shapes.items()})
    return Source(text, weights)


def _decoder_step(p: str, with_past: bool) -> str:
    """Return one layer of causal attention. `p` is a prefix for its names."""
    if with_past:
        cache = f"""{p}cached = Shape(past_key)  {p}start = Gather({p}cached, `2`)
            {p}keys = Concat<axis=2>(past_key, {p}kh)  {p}values = Concat<axis=2>(past_value, {p}vh)"""
    else:
        cache = f"{p}start = Identity(`0`)  {p}keys = Identity({p}kh)  {p}values = Identity({p}vh)"
    heads = " ".join(
        f"{p}{x} = MatMul({p}h, w{x})  {p}{x}s = Reshape({p}{x}, `[0,0,2,8]`) "
        f"{p}{x}h = Transpose<perm=[0,2,1,3]>({p}{x}s)"
        for x in "qkv"
    )
    return f"""{p}h = Gather(word_table, input_ids)  {heads}  {cache}
        {p}sizes = Shape(input_ids)  {p}length = Gather({p}sizes, `1`)  {p}end = Add({p}start, {p}length)
        {p}positions = Range({p}start, {p}end, `1`)  {p}places = Gather(position_table, {p}positions)
        {p}all = Range(`0`, {p}end, `1`)  {p}rows = Unsqueeze({p}positions, `[1]`)
        {p}causal = LessOrEqual({p}all, {p}rows)  {p}mask = Cast<to=9>(attention_mask)
        {p}wide = Unsqueeze({p}mask, `[1,2]`)  {p}visible = And({p}causal, {p}wide)
        {p}kt = Transpose<perm=[0,1,3,2]>({p}keys)  {p}dots = MatMul({p}qh, {p}kt)
        {p}masked = Where({p}visible, {p}dots, `-1e9`)  {p}attention = Softmax<axis=3>({p}masked)
        {p}mixed = MatMul({p}attention, {p}values)  {p}back = Transpose<perm=[0,2,1,3]>({p}mixed)
        {p}joined = Reshape({p}back, `[0,0,16]`)  {p}sum = Add({p}joined, {p}places)  {p}next = MatMul({p}sum, head)"""


_DECODER_INPUTS = """int64[batch,seq] input_ids, int64[batch,total] attention_mask,
    float[batch,2,past,8] past_key, float[batch,2,past,8] past_value"""
_DECODER_OUTPUTS = """float[batch,seq,200] logits,
    float[batch,2,total,8] present_key, float[batch,2,total,8] present_value"""
_DECODER_WEIGHTS = _weights(
    0.4, word_table=(200, 16), position_table=(256, 16), wq=(16, 16), wk=(16, 16), wv=(16, 16), head=(16, 200)
)


def _decoder_branch(p: str, with_past: bool) -> str:
    return f"{p}step () => (float[?,?,200] {p}next, float[?,2,?,8] {p}keys, float[?,2,?,8] {p}values) " + (
        f"{{ {_decoder_step(p, with_past)} }}"
    )


ENCODER = _encoder()
DECODER = Source(
    f"""decoder ({_DECODER_INPUTS}) => ({_DECODER_OUTPUTS}) {{ {_decoder_step("", with_past=True)}
    logits = Identity(next)  present_key = Identity(keys)  present_value = Identity(values) }}""",
    _DECODER_WEIGHTS,
)
MERGED = Source(
    f"""merged ({_DECODER_INPUTS}, bool[1] use_cache_branch) => ({_DECODER_OUTPUTS}) {{
    logits, present_key, present_value = If(use_cache_branch) <
        then_branch = {_decoder_branch("later_", with_past=True)},
        else_branch = {_decoder_branch("first_", with_past=False)}> }}""",
    _DECODER_WEIGHTS,
)
CNN = Source(
    """cnn (float[batch,3,height,width] image) => (float[batch,10] classes, float[batch,16] features) {
    conv = Conv<pads=[1,1,1,1]>(image, w1, b1)  normed = BatchNormalization(conv, gain, shift, mean, variance)
    active = Clip(normed, `0.0`, `6.0`)  small = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(active)
    deep = Conv<pads=[1,1,1,1]>(small, w2, b2)  leaky = LeakyRelu<alpha=0.1>(deep)  pool = GlobalAveragePool(leaky)
    features = Squeeze(pool, `[2,3]`)  flat = Flatten(pool)  classes = Gemm<transB=1>(flat, w3, b3) }""",
    _weights(0.1, w1=(8, 3, 3, 3), b1=(8,), shift=(8,), mean=(8,), w2=(16, 8, 3, 3), b2=(16,), w3=(10, 16), b3=(10,))
    | {"gain": 1 + normal(8, scale=0.1), "variance": np.ones(8, np.float32)},
)
VOICE = Source(
    """voice (float[batch,samples] audio, float[batch,8] state, int64 sr)
    => (float[batch,1] speech, float[batch,8] new_state) {
    sizes = Shape(audio)  length = Gather(sizes, `1`)  short = Less(length, `256`)
    framed = If(short) <
        then_branch = pad () => (float[?,?] padded) { padded = Pad<mode="edge">(audio, `[0,0,0,64]`) },
        else_branch = trim () => (float[?,?] trimmed) { trimmed = Slice(audio, `[-256]`, `[1000000]`, `[1]`) }>
    signal = Unsqueeze(framed, `[1]`)  wideband = Equal(sr, `16000`)
    bands = If(wideband) <
        then_branch = high () => (float[?,8,?] power16) {
            bands16 = Conv<strides=[8]>(signal, filters16)  power16 = Relu(bands16) },
        else_branch = low () => (float[?,8,?] power8) {
            bands8 = Conv<strides=[4]>(signal, filters8)  power8 = Abs(bands8) }>
    energy = ReduceMean<keepdims=0>(bands, `[2]`)  memory = MatMul(state, recurrence)  sum = Add(energy, memory)
    new_state = Tanh(sum)  score = MatMul(new_state, head)  speech = Sigmoid(score) }""",
    _weights(0.3, filters16=(8, 1, 16), filters8=(8, 1, 8), recurrence=(8, 8), head=(8, 1)),
)
SAMPLER = Source(
    """sampler (float[batch,16] x, float[1] temperature, float[12] boost) => (float[batch,12] probabilities) {
    raw = MatMul(x, w)  boosted = Add(raw, boost)  cooled = Div(boosted, temperature)
    probabilities = Softmax(cooled) }""",
    _weights(0.3, w=(16, 12)) | {"temperature": np.ones(1, np.float32), "boost": np.zeros(12, np.float32)},
)
DETECTOR = Source(
    """detector (float[batch,anchors,16] x)
    => (float[batch,anchors,7] detections, float[batch,anchors,12] logits, int64[batch,anchors] labels) {
    offsets = MatMul(x, box_head)  unit = Sigmoid(offsets)  boxes = Mul(unit, `640.0`)
    raw = MatMul(x, score_head)  scores = Sigmoid(raw)  detections = Concat<axis=2>(boxes, scores)
    open = MatMul(x, class_head)  logits = Where(banned, `-1e9`, open)
    labels = ArgMax<axis=2, keepdims=0>(logits) }""",
    _weights(0.3, box_head=(16, 4), score_head=(16, 3), class_head=(16, 12)) | {"banned": np.arange(12) == 0},
)
BASES = {
    "encoder": ENCODER,
    "decoder": DECODER,
    "merged decoder": MERGED,
    "cnn": CNN,
    "voice detector": VOICE,
    "sampler": SAMPLER,
    "detector": DETECTOR,
}


def sentences(batch: int = 2, length: int = 6, mask: Sequence[Sequence[int]] = (), token: int = 5) -> Feeds:
    """Return inputs for the encoder, with `token` as the last token of each row."""
    ids = np.random.default_rng(0).integers(1, 900, (batch, length))
    ids[:, -1] = token
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2}
    if mask:
        feeds["attention_mask"] = np.array(mask)
    return feeds


def step(batch: int = 2, length: int = 3, past: int = 4, padded: int = 0) -> Feeds:
    """Return inputs for the decoder. The first row has `padded` positions of padding on its left."""
    mask = np.ones((batch, past + length), np.int64)
    mask[0, :padded] = 0
    return {
        "input_ids": np.random.default_rng(0).integers(0, 200, (batch, length)),
        "attention_mask": mask,
        "past_key": normal(batch, 2, past, 8),
        "past_value": normal(batch, 2, past, 8, seed=1),
    }


def merged_step(past: int, padded: int = 0) -> Feeds:
    return step(past=past, padded=padded) | {"use_cache_branch": np.array([past > 0])}


def images(batch: int = 2, height: int = 8, width: int = 8, scale: float = 1.0) -> Feeds:
    return {"image": normal(batch, 3, height, width, scale=scale)}


def sound(samples: int = 512, rate: int = 16000) -> Feeds:
    return {"audio": normal(2, samples), "state": normal(2, 8), "sr": np.array(rate)}


def rows(**overrides: Array) -> Feeds:
    return {"x": normal(2, 16), **overrides}


def anchors(count: int = 5, scale: float = 1.0) -> Feeds:
    return {"x": normal(2, count, 16, scale=scale)}
