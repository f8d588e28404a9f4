"""When and where a run's checkpoint is saved, so that no steps are lost however the run ends."""

from __future__ import annotations

import logging
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from tracefold.errors import TracefoldError
from tracefold.storage.locks import uninterrupted
from tracefold.storage.privacy import OWNER_ONLY, Access
from tracefold.training.loop import DivergedError, Loop

_log = logging.getLogger(__name__)
# A checkpoint holds every loss so far, so saving each of thousands of short epochs would take quadratic time.
_MOST_UNSAVED_SHARE, _MOST_UNSAVED_SECONDS = 0.01, 10


class CheckpointSaver:
    """Saves a loop's checkpoint as epochs end, and when the run fails."""

    def __init__(self, loop: Loop, path: Path | None, may_overwrite: bool, limits: set[Access]) -> None:
        """Set up saving. Without `may_overwrite`, it only rescues a failed run, and never replaces a file."""
        self._loop, self._path, self._may_overwrite = loop, path, may_overwrite
        self._saved_epochs, self._saved_at = len(loop.epochs), time.monotonic()
        self._has_warned = False
        self._limits = limits  # of the model and the data, as private as which a checkpoint is

    def after_epoch(self) -> None:
        epochs = len(self._loop.epochs)
        is_due = epochs - self._saved_epochs >= _MOST_UNSAVED_SHARE * epochs
        if is_due or time.monotonic() - self._saved_at >= _MOST_UNSAVED_SECONDS:
            self._save()

    def finish(self) -> None:
        if self._saved_epochs < len(self._loop.epochs) or self._loop.stopped == "on_step":
            self._save()

    def _save(self) -> None:
        """Save the checkpoint, or warn: a failed write is no reason to end the run that it should protect."""
        if self._path is None or not self._may_overwrite:
            return
        try:
            self._loop.checkpoint().save(self._path, self._limits)
        except DivergedError:
            raise
        except TracefoldError as error:
            if not self._has_warned:
                _log.warning("%s Training goes on, and will try again.", error)
            self._has_warned = True
        else:
            self._saved_epochs, self._saved_at = len(self._loop.epochs), time.monotonic()

    @contextmanager
    def rescuing(self) -> Iterator[None]:
        """Save the steps taken if anything but divergence ends the block, and say in the error how to go on."""
        try:
            yield
        except DivergedError:
            raise
        except BaseException as error:
            steps = len(self._loop.losses)
            if self._path is None or steps == self._loop.first_step:
                raise
            try:
                with uninterrupted():
                    advice = self._rescue(self._path)
            except KeyboardInterrupt:  # A second Ctrl-C, which was held back until the checkpoint was saved.
                pass
            if isinstance(error, KeyboardInterrupt):
                raise KeyboardInterrupt(f"interrupted after step {steps:,}. {advice}") from None
            if isinstance(error, TracefoldError):
                error.hint = f"{error.hint} The run had taken {steps:,} steps. {advice}".strip()
            else:
                error.add_note(f"The run had taken {steps:,} steps. {advice}")
                _log.warning("the run stopped after step %d. %s", steps, advice)
            raise

    def _rescue(self, path: Path) -> str:
        """Save in the usual place or, if that disk is full, in another. Return what to tell the user."""
        checkpoint = self._loop.checkpoint()
        failures = []
        for place in self._places(path):
            try:
                checkpoint.save(place, self._limits if place.parent == path.parent else {OWNER_ONLY})
            except TracefoldError as error:
                failures.append(error)
                continue
            if place == path:
                return f"Add --resume to go on from {path}."
            return f"Add --checkpoint {shlex.quote(str(place))} --resume to go on."
        return f"No checkpoint could be saved: {failures[0]}"

    def _places(self, path: Path) -> Iterator[Path]:
        if self._may_overwrite:
            yield path
        else:
            yield _unused(path)
        yield _unused(Path(tempfile.gettempdir(), path.name))
        yield _unused(Path.cwd() / path.name)


def _unused(path: Path) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    while path.exists():
        path = next(numbered)
    return path
