"""The options of verification."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from tracefold.options import ArraysLike, OptionGroup, PathLike, check, check_range, option, shape_syntax


class VerifyOptions(OptionGroup):
    """`inputs`, and each name in `test_shape` and `test_dim`, takes one value or a list of them."""

    heading = "Verification"
    commands = ("optimize", "verify")

    verify: bool | None = option(
        None,
        "Compare the result with the original. Typed out, it also fails if that cannot be done.",
        default_text="on where it can run",
        commands=("optimize", "train"),
    )
    inputs: ArraysLike | Sequence[ArraysLike] | None = option(
        None, "Inputs to run on, by name. Any that it lacks are generated.", "FILE.npz"
    )
    test_shape: Mapping[str, Sequence[int] | Sequence[Sequence[int]]] = option(
        {}, "Also try an input at this shape.", "NAME=1,3,640,640", parse=shape_syntax.several_shapes
    )
    test_dim: Mapping[str, int | Sequence[int]] = option(
        {}, "Also try a named axis at this size.", "NAME=512", parse=shape_syntax.several_axes
    )
    custom_ops: PathLike | None = option(None, "Load this library of ops into onnxruntime.", "LIBRARY")
    rtol: float | None = option(
        None, "The error allowed, relative to an output's largest value.", "X", default_text="by type", least=0
    )
    atol: float = option(0.0, "The absolute error allowed on top of that.", "X", least=0)

    def check(self) -> None:
        for name, sizes in self.test_dims.items():
            check(bool(sizes), f"--test-dim {name} has no size")
            for size in sizes:
                check_range(f"test_dim {name}", size, 0, 2**62)
        for name, shapes in self.test_shapes.items():
            for size in chain.from_iterable(shapes):
                check(-1 <= size < 2**62, f"--test-shape {name}: {size} is not a size", "Use -1 for any size.")

    @property
    def test_shapes(self) -> dict[str, list[list[int]]]:
        return {name: _as_shapes(given) for name, given in self.test_shape.items()}

    @property
    def test_dims(self) -> dict[str, list[int]]:
        return {name: list(given) if isinstance(given, Sequence) else [given] for name, given in self.test_dim.items()}


def _as_shapes(given: Sequence[Any]) -> list[list[int]]:
    is_list_of_shapes = len(given) > 0 and isinstance(given[0], Sequence)
    return [list(shape) for shape in given] if is_list_of_shapes else [list(given)]
