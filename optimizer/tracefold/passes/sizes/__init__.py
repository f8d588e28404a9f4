"""Fixes dynamic axes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from tracefold.options import EDITING_COMMANDS, OptionGroup, check_range, option, shape_syntax
from tracefold.program.passes import SAME_AT_FIXED_SIZES, Pass


class SizeOptions(OptionGroup):
    """The sizes at which dynamic axes are fixed."""

    heading = "Sizes"
    commands = EDITING_COMMANDS

    input_shape: Mapping[str, Sequence[int]] = option(
        {}, "Fix an input's shape. -1 keeps an axis dynamic.", "NAME=1,3,224,224", parse=shape_syntax.shapes
    )
    dim: Mapping[str, int] = option({}, "Fix a named axis wherever it occurs.", "NAME=8", parse=shape_syntax.axes)

    def check(self) -> None:
        for name, size in self.dim.items():
            check_range(f"dim {name}", size, 0, 2**62)


def fix_inputs(options: SizeOptions) -> Iterator[Pass]:
    if options.input_shape or options.dim:
        from tracefold.passes.sizes.fix_shapes import fix_shapes

        run = partial(fix_shapes, input_shapes=options.input_shape, axes=options.dim)
        yield Pass("ShapeFixingPass", run, SAME_AT_FIXED_SIZES)


def fix_outputs(options: SizeOptions) -> Iterator[Pass]:
    if options.input_shape or options.dim:
        from tracefold.passes.sizes.fix_shapes import declare_fixed_outputs

        yield Pass("OutputShapePass", declare_fixed_outputs, keeps_shapes=True)
