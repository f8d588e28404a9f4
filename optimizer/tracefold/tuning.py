"""`tracefold.train` and its result."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tracefold.build import Loaded, run_passes
from tracefold.delivery import Delivery, PathLike, check_output
from tracefold.errors import CheckError, TracefoldError
from tracefold.graph.query import name_of
from tracefold.graph.shapes.facts import known
from tracefold.options import Options, Patterns, TrainingOptions, check, check_range, flag
from tracefold.runtime import sandbox
from tracefold.runtime.compare import Tolerance
from tracefold.runtime.verify import FAILED, OFF, PASSED, Verdict, opened
from tracefold.runtime.verify import verify as verify_pair
from tracefold.storage.arrays import ArraysLike
from tracefold.storage.blocks import Array
from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.storage.model import all_values, set_weight
from tracefold.storage.reader import ModelLike, Stored, read_model
from tracefold.storage.skeleton import Skeleton
from tracefold.storage.staging import Staging
from tracefold.storage.weights import Weight
from tracefold.training.batch_axis import Forward
from tracefold.training.check import StepCheck, check_step
from tracefold.training.checkpoint import Checkpoint
from tracefold.training.data import Data
from tracefold.training.loop import Loop, OnStep
from tracefold.training.plan import Plan
from tracefold.training.saving import CheckpointSaver
from tracefold.training.step import Step, build_step

_log = logging.getLogger(__name__)
REPORT_VERSION = 1
_DEFAULT_BATCH = 32
_CHOSEN = ("trainable", "freeze")  # A checkpoint shows these in the names of its state.


class TrainResult:
    """A tuned model, and a report with the losses."""

    def __init__(self, skeleton: Skeleton, report: dict[str, Any]) -> None:
        self._skeleton = skeleton
        self.report = report

    @cached_property
    def model(self) -> onnx.ModelProto:
        return self._skeleton.to_proto()


def train(
    model: ModelLike,
    data: ArraysLike,
    output: PathLike | None = None,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    seed: int = 0,
    validation: ArraysLike | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    promote: bool = True,
    keep_tied: Patterns = (),
    insert_constants: bool = True,
    verify: bool = True,
    report: PathLike | None = None,
    on_step: OnStep | None = None,
    **training: Any,
) -> TrainResult:
    """Fine-tune a model on arrays named after its inputs, and `target`.

    `training` takes the training flags of `tracefold train`, spelled as in Python: `loss`, `optimizer`, `lr` and
    so on. `on_step(done, total, loss)` is called after each step. An interrupt or an error saves a checkpoint.
    """
    given = vars(TrainingOptions(**training))
    options = Options(train=True, keep_tied=keep_tied, insert_constants=insert_constants, **given)
    check(options.optimizer != "none", "--optimizer none cannot train", "Use `optimize --train` for gradients alone.")
    for name, value, least in (("epochs", epochs, 1), ("batch_size", batch_size, 1), ("seed", seed, 0)):
        check_range(name, value, least)
    saved = _checkpoint_path(checkpoint, output)
    check(saved is not None or not resume, "--resume needs --checkpoint")
    if output is not None:
        check_output(output)
    sandbox.warm_up()

    stored = read_model(model)
    earlier = _earlier_checkpoint(saved, resume)
    plan, step, identity = _build(stored, options)
    if resume and earlier is not None and (pinned := _first_release_choice(earlier, stored, plan, options)):
        plan, step, identity = _build(stored, pinned)
    with _forward(stored, step) as forward:
        examples = Data(data, step, forward)
        held_out = None if validation is None else Data(validation, step, forward, like=examples)
    size = _batch_size(batch_size, examples, held_out)
    settings = {flag(f.name): getattr(options, f.name) for f in fields(TrainingOptions) if f.name not in _CHOSEN}
    settings |= {"--batch-size": size, "--seed": seed, "model": identity, "data set": examples.digest()}
    start = Checkpoint(settings, {name: np.array(array, order="C") for name, array in step.arrays()})
    notes = [*step.notes, *examples.notes, *(held_out.notes if held_out else ())]
    if earlier is not None and saved is not None:
        if resume:
            start = _resumed(earlier, start, saved, epochs * examples.batch_count(size))
        elif checkpoint is not None:
            notes.append(f"this run starts over and will replace {saved}. Stop it and add --resume to go on from there")

    with ExitStack() as stack:
        keep = [path for path in (data, validation, saved) if isinstance(path, str | os.PathLike)]
        delivery = None if output is None else stack.enter_context(Delivery(output, [stored], report, keep))
        if delivery is not None:
            check(not delivery.is_folder, "-o must name a file")
            delivery.require_free(delivery.output, may_be_input=True)
        if checkpoint is not None:
            stack.enter_context(Staging()).path(Path(checkpoint))  # Fail now if it cannot be written.
        checked = _verified(stored, plan, step, examples, size) if verify else StepCheck(OFF)
        sandbox.shut_down()
        notes += checked.notes
        for note in notes:
            _log.warning("%s", note)
        loop = Loop(step, start, examples, held_out, size, seed, stored.label)
        loop.bakes_rate = not promote
        saver = CheckpointSaver(loop, saved, is_ours=checkpoint is not None or resume)
        with saver.rescuing(), stack.pop_all():  # What was staged goes first, as a full disk needs that room.
            began = time.perf_counter()
            loop.run(epochs, saver.after_epoch, on_step)
            saver.finish()
            summary = _report(loop, plan, checked.verdict, time.perf_counter() - began) | {"notes": notes}
            for parameter in plan.parameters:
                set_weight(parameter, Weight.from_array(loop.state[name_of(parameter)], plan.model.spill))
            result = TrainResult(encode(plan.model), summary)
            if delivery is not None:
                files = delivery.side_files(stored)  # Those of an earlier run must not stay beside this model.
                delivery.add_model(result._skeleton, delivery.output)
                delivery.add_feeds(stored, {}, files)
                delivery.note_leftovers(files)
                result.report["output"] = delivery.relative(delivery.output)
                for note in delivery.notes:
                    _log.warning("%s", note)
                notes += delivery.notes
                delivery.deliver(result.report)
    return result


def _build(stored: Stored, options: Options) -> tuple[Plan, Step, str]:
    """Return the folded model's plan, its step, and the digest of the model as it came."""
    loaded = Loaded(stored, options)
    identity = loaded.signature.program()
    run_passes(loaded, options, {})
    plan = known(loaded.plan)
    return plan, build_step(plan, loaded.numbering, fed_noise=True), identity


def _first_release_choice(earlier: Checkpoint, stored: Stored, plan: Plan, options: Options) -> Options | None:
    """Return options that train what a checkpoint of the first release holds, if the globs now choose otherwise."""
    if earlier.parameters is not None:
        return None
    constants = {name_of(value) for value in all_values(decode(stored.skeleton).graph)}
    held = [name for name in earlier.state if name in constants]
    if not held or set(held) == constants.intersection(map(name_of, plan.parameters)):
        return None
    _log.warning("the checkpoint trains other parameters than these flags now choose, and goes on with its own")
    return replace(options, trainable=held, freeze=())


@contextmanager
def _forward(original: Stored, step: Step) -> Iterator[Forward]:
    """Yield a function that runs the model as it came. What it cannot run is left for the step to explain."""
    names = {info.name for info in original.skeleton.proto.graph.input}
    with ExitStack() as stack:

        @cache
        def session() -> sandbox.Session:
            return stack.enter_context(opened(original))

        def forward(batch: dict[str, Array]) -> Array | None:
            try:
                output: Array = session().run({name: batch[name] for name in batch if name in names})[step.output]
            except sandbox.RunError:
                return None
            return output

        yield forward


def _checkpoint_path(checkpoint: PathLike | None, output: PathLike | None) -> Path | None:
    if checkpoint is not None:
        return Path(checkpoint)
    return None if output is None else Path(f"{os.fspath(output).removesuffix('.onnx')}.checkpoint.npz")


def _batch_size(wanted: int | None, *sets: Data | None) -> int:
    fixed = next(data.fixed_batch for data in sets if data is not None)
    for data in filter(None, sets):
        if fixed and (wanted not in (None, fixed) or data.count < fixed):
            cause = f"the model takes exactly {fixed} examples at a time, not {min(wanted or fixed, data.count)}"
            raise TracefoldError(cause, file=data.label, hint="Use that batch size, or export with a dynamic batch.")
    return fixed or wanted or _DEFAULT_BATCH


def _earlier_checkpoint(path: Path | None, resume: bool) -> Checkpoint | None:
    if path is not None and path.exists():
        return Checkpoint.load(path)  # Even without `resume`: no other kind of file may be overwritten.
    if resume:
        raise TracefoldError("does not exist, so there is nothing to resume", file=path, hint="Run without --resume.")
    return None


def _resumed(earlier: Checkpoint, fresh: Checkpoint, path: Path, total: int) -> Checkpoint:
    earlier.require_fit(fresh, path)
    if len(earlier.losses) > total:
        raise TracefoldError(f"is {len(earlier.losses):,} steps in, past the end", file=path, hint="Raise --epochs.")
    return earlier


def _verified(original: Stored, plan: Plan, step: Step, data: Data, size: int) -> StepCheck:
    """Check on the first batch that what is about to be trained is still the original, and the step its derivative."""
    names = {info.name for info in original.skeleton.proto.graph.input}
    batch = {name: array for name, array in next(data.batches(size, np.arange(data.count))).items() if name in names}
    checked = StepCheck(verify_pair(original, Stored(encode(plan.model), original.label), Tolerance(), batch))
    if checked.verdict.status == PASSED:
        checked = check_step(step, Stored(step.skeleton, original.label), checked.verdict, {}, Tolerance())
    if checked.verdict.status == FAILED:
        hint = "Nothing was trained. If the model is that sensitive to rounding, pass --no-verify."
        raise CheckError(f"verification failed: {checked.verdict.detail}", file=original.label, hint=hint)
    return checked


def _report(loop: Loop, plan: Plan, verdict: Verdict, seconds: float) -> dict[str, Any]:
    options, taken = loop.step.options, range(loop.first_step, len(loop.losses))
    return {
        "version": REPORT_VERSION,
        "source": loop.label,
        "output": None,
        "sessions": loop.stepper.sessions,
        "compiles": {"before": len(set(map(options.step_size, taken))), "after": loop.stepper.sessions},
        "loss": options.loss,
        "optimizer": options.optimizer,
        "examples": loop.data.count,
        "batch_size": loop.batch_size,
        "dropped_per_epoch": max(loop.data.count - loop.per_epoch * loop.batch_size, 0),
        "steps": len(loop.losses),
        "resumed_at": loop.first_step,
        "seconds": seconds,
        "verified": verdict.status,
        "verification": verdict.detail,
        "epochs": loop.epochs,
        "losses": loop.losses,
        "parameters": list(map(name_of, plan.parameters)),
        "modules": list(map(vars, plan.sizes)),
        "untied": plan.untied,
    }
