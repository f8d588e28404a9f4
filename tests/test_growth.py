"""Work grows in step with the graph. It is counted in Python calls, which no busy machine changes."""

import cProfile
import pstats

import pytest

import tracefold
from support import FUNCTION, layer, parse, save


def repeated(text, count, separator=" "):
    return separator.join(text.format(i=i, j=i + 1) for i in range(count))


def layers(text, count, after="", **constants):
    graph = f"(float[N,4] h0) => (float[N,4] h{count}) {{ {repeated(text, count)} }} {after}"
    return parse(graph, domains=["local"], **constants)


def each(name, count):
    return {f"{name}{i}": (4,) for i in range(count)}


def shared_weights(count):
    return layers("m{i} = MatMul(h{i}, w) b{i} = Identity(bias) h{j} = Add(m{i}, b{i})", count, w=(4, 4), bias=(4,))


def chain_of_constants(count):
    nodes = f"{repeated('c{j} = Sin(c{i})', count)} y = Mul(x, c{count})"
    return parse(f"(float[4] x) => (float[4] y) {{ {nodes} }}", c0=(4,))


def rows_of_one_table(count):
    indices = {f"k{i}": i for i in range(count)}
    return layers("r{i} = Gather(table, k{i}) h{j} = Mul(h{i}, r{i})", count, table=(count, 4), **indices)


def nested_functions(count):
    outer = repeated("@F{i} (x, w) => (y) {{ a = local.G(x) y = Mul(a, w) }}", count)
    bodies = f"{outer} @G (x) => (y) {{ y = Sin(x) }}".replace("@", FUNCTION)
    return layers("h{j} = local.F{i}(h{i}, w{i})", count, bodies, **each("w", count))


def wide_concat(count):
    nodes = f"{repeated('a{i} = Mul(x, w{i})', count)} y = Concat<axis=1>({repeated('a{i}', count, ', ')})"
    return parse(f"(float[N,4] x) => (float[N,?] y) {{ {nodes} }}", **each("w", count))


@pytest.mark.parametrize(
    ("model", "train"),
    [
        (shared_weights, True),
        (chain_of_constants, False),
        (rows_of_one_table, True),
        (nested_functions, False),
        (nested_functions, True),
        (wide_concat, True),
    ],
)
def test_four_times_the_nodes_take_about_four_times_the_work(model, train):
    def calls(count):
        profile = cProfile.Profile()
        profile.runcall(tracefold.optimize, model(count), train=train, verify=False)
        return pstats.Stats(profile).total_calls

    calls(2)  # Imports and caches are not the graph's work.
    assert calls(320) < 4.4 * calls(80)


def test_replacing_four_times_the_feeds_takes_about_four_times_the_work(cli):
    def calls(count):
        arguments = [*(save(layer(w=i + 2), f"{count}/{i}.onnx") for i in range(count)), "--promote", "--no-verify"]
        cli("optimize", *arguments, "-qo", f"out{count}")
        profile = cProfile.Profile()
        profile.runcall(cli, "optimize", *arguments, "-qo", f"out{count}")
        return pstats.Stats(profile).total_calls

    assert calls(40) < 4.4 * calls(10)
