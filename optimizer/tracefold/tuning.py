"""`tracefold.train` and its result."""

from __future__ import annotations

import os
import time
from contextlib import ExitStack
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tracefold.build import Loaded, run_passes
from tracefold.delivery import Delivery, PathLike
from tracefold.errors import CheckError, TracefoldError
from tracefold.graph.query import name_of
from tracefold.graph.shapes.facts import known
from tracefold.options import Options, Patterns, TrainingOptions, check, check_range, flag
from tracefold.runtime import sandbox
from tracefold.runtime.compare import Tolerance
from tracefold.runtime.verify import FAILED, OFF, Verdict
from tracefold.runtime.verify import verify as verify_pair
from tracefold.storage.arrays import ArraysLike
from tracefold.storage.encode import encode
from tracefold.storage.model import set_weight
from tracefold.storage.reader import ModelLike, Stored, read_model
from tracefold.storage.skeleton import Skeleton
from tracefold.storage.staging import Staging
from tracefold.storage.weights import Weight
from tracefold.training.checkpoint import Checkpoint
from tracefold.training.data import Data
from tracefold.training.loop import Loop, OnStep
from tracefold.training.step import Step, build_step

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
    so on. `on_step(done, total, loss)` is called after each step. KeyboardInterrupt saves a checkpoint first.
    """
    given = vars(TrainingOptions(**training))
    options = Options(train=True, keep_tied=keep_tied, insert_constants=insert_constants, **given)
    check(options.optimizer != "none", "--optimizer none cannot train", "Use `optimize --train` for gradients alone.")
    for name, value, least in (("epochs", epochs, 1), ("batch_size", batch_size, 1), ("seed", seed, 0)):
        check_range(name, value, least)
    saved = _checkpoint_path(checkpoint, output)
    check(saved is not None or not resume, "--resume needs --checkpoint")
    if verify:
        sandbox.warm_up()

    stored = read_model(model)
    loaded = Loaded(stored, options)
    identity = loaded.signature.program()
    run_passes(loaded, options, {})
    plan = known(loaded.plan)
    step = build_step(plan, loaded.numbering, fed_noise=True)
    examples, held_out = Data(data, step), None if validation is None else Data(validation, step)
    size = _batch_size(batch_size, examples, held_out)
    settings = {flag(f.name): getattr(options, f.name) for f in fields(TrainingOptions) if f.name not in _CHOSEN}
    settings |= {"--batch-size": size, "--seed": seed, "model": identity, "data set": examples.digest()}
    start = _starting_point(step, settings, saved, resume, epochs * examples.batch_count(size))

    with ExitStack() as stack:
        keep = [path for path in (data, validation, saved) if isinstance(path, str | os.PathLike)]
        delivery = None if output is None else stack.enter_context(Delivery(output, [stored], report, keep))
        if delivery is not None:
            check(not delivery.is_folder, "-o must name a file")
            delivery.require_free(delivery.output, may_be_input=True)
        if checkpoint is not None:
            stack.enter_context(Staging()).path(Path(checkpoint))  # Fail now if it cannot be written.
        verdict = _verified(stored, loaded, examples, size) if verify else OFF
        loop = Loop(step, start, examples, held_out, size, seed, stored.label)
        loop.bakes_rate = not promote
        began = time.perf_counter()
        try:
            loop.run(epochs, saved if checkpoint is not None or resume else None, on_step)
        except KeyboardInterrupt:
            if saved is None or len(loop.losses) == loop.first_step:
                raise
            loop.save(saved)
            message = f"interrupted after step {len(loop.losses):,}. Add --resume to go on from {saved}."
            raise KeyboardInterrupt(message) from None

        for parameter in plan.parameters:
            set_weight(parameter, Weight.from_array(loop.state[name_of(parameter)], loaded.model.spill))
        result = TrainResult(encode(loaded.model), _report(loop, verdict, time.perf_counter() - began))
        result.report["parameters"] = list(map(name_of, plan.parameters))
        if delivery is not None:
            delivery.side_files(stored)  # Those of an earlier run must not stay beside this model.
            delivery.add_model(result._skeleton, delivery.output)
            result.report["output"] = delivery.relative(delivery.output)
            delivery.deliver(result.report)
    return result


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


def _starting_point(step: Step, settings: dict[str, Any], path: Path | None, resume: bool, total: int) -> Checkpoint:
    state = {name: np.array(array, order="C") for name, array in step.arrays()}
    fresh = Checkpoint(settings, state)
    if path is None or not (resume or path.exists()):
        return fresh
    if not path.exists():
        raise TracefoldError("does not exist, so there is nothing to resume", file=path, hint="Run without --resume.")
    earlier = Checkpoint.load(path)  # Even without `resume`: no other kind of file may be overwritten.
    if not resume:
        return fresh
    earlier.require_fit(fresh, path)
    if len(earlier.losses) > total:
        raise TracefoldError(f"is {len(earlier.losses):,} steps in, past the end", file=path, hint="Raise --epochs.")
    return earlier


def _verified(original: Stored, loaded: Loaded, data: Data, size: int) -> Verdict:
    """Check on the first batch that what is about to be trained is still the original."""
    names = {info.name for info in original.skeleton.proto.graph.input}
    batch = {name: array for name, array in next(data.batches(size, np.arange(data.count))).items() if name in names}
    verdict = verify_pair(original, Stored(encode(loaded.model), original.label), Tolerance(), batch)
    sandbox.shut_down()
    if verdict.status == FAILED:
        hint = "Nothing was trained. If the model is that sensitive to rounding, pass --no-verify."
        raise CheckError(f"verification failed: {verdict.detail}", file=original.label, hint=hint)
    return verdict


def _report(loop: Loop, verdict: Verdict, seconds: float) -> dict[str, Any]:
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
    }
