"""Models with layers, and the edits that make a second model of one."""

import random

import numpy as np
import onnx

from support import floats, parse

WIDTH = 4


def layers(indices, swapped=(), seed=0, named=True, shared=False):
    """Return residual layers with the weights of `indices`. Those at the places `swapped` have Tanh for Erf."""
    text, constants = [], {"rest": [WIDTH]}
    for place, index in enumerate(indices):
        p, w = f"l{place}_", "w" if shared else f"w{place}"
        text.append(f"""{p}n = LayerNormalization(h{place}, one) {p}s = Shape<end=1>(h{place})
            {p}c = Concat<axis=0>({p}s, rest) {p}q = MatMul({p}n, {w}q) {p}k = MatMul({p}n, {w}k)
            {p}m = Mul({p}q, {p}k) {p}e = {"Tanh" if place in swapped else "Erf"}({p}m) {p}r = Reshape({p}e, {p}c)
            h{place + 1} = Add(h{place}, {p}r)""")
        constants |= {f"{w}{kind}": floats(WIDTH, WIDTH, seed=[seed, index, ord(kind)]) for kind in "qk"}
    interface = f"(float[N,{WIDTH}] h0) => (float[N,{WIDTH}] y)"
    body = f"{' '.join(text)} y = Neg(h{len(indices)})"
    model = parse(f"{interface} {{ {body} }}", one=np.ones(WIDTH, np.float32), **constants)
    for position, node in enumerate(model.graph.node[:-1] if named else ()):
        node.name = f"/encoder/layer.{position // 9}/{node.op_type}_{position}"
    return model


def scrambled(model, seed=0, keep_node_names=False):
    """Return a model with all inner values renamed, and its nodes and initializers in another order."""
    copy, rng = onnx.ModelProto(), random.Random(seed)
    copy.CopyFrom(model)
    interface = {"", *(info.name for info in (*model.graph.input, *model.graph.output))}
    names = {name: name for name in interface}

    def rename(name):
        return names.setdefault(name, f"v{rng.getrandbits(48)}")

    def visit(graph):
        if isinstance(graph, onnx.FunctionProto):
            graph.input[:], graph.output[:] = list(map(rename, graph.input)), list(map(rename, graph.output))
        else:
            for item in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
                item.name = rename(item.name)
            graph.initializer.sort(key=lambda _: rng.random())
        for node in graph.node:
            node.input[:], node.output[:] = list(map(rename, node.input)), list(map(rename, node.output))
            node.name = node.name if keep_node_names else ""
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    visit(attribute.g)
        graph.node.sort(key=lambda _: rng.random())

    for body in (copy.graph, *copy.functions):
        visit(body)
    return copy
