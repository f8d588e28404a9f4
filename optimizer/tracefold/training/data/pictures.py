"""The pictures in some folders, which have a folder for each class, at the size that a model takes."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tracefold.errors import TracefoldError, brief, some, unreadable
from tracefold.events import Note
from tracefold.options.training import DataOptions
from tracefold.storage.contents import metadata
from tracefold.training.data.batch_axis import Forward
from tracefold.training.data.classes import Labels
from tracefold.training.data.extra import data_library
from tracefold.training.data.preprocessing import METADATA_KEY, Preprocessor
from tracefold.training.data.spool import Spool
from tracefold.training.data.task import Task
from tracefold.weights.blocks import Array

_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
_LEFT_BY_SYSTEMS = ("thumbs.db", "desktop.ini", "__macosx")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test"}
_USUAL_SIDE = 224
_BATCH_PIXELS = 16 * _USUAL_SIDE**2


class NotPictures(Note):
    files: list[str]
    template = "left out, as their names are not those of pictures: {files}"


class Pictures:
    """The pictures and labels of some folders. `fit` reads them, and must be called before `arrays`."""

    lengths = None

    def __init__(self, folders: Sequence[Path], options: DataOptions) -> None:
        self.label, self._options = ", ".join(map(str, folders)), options
        self.labels, self._others = Labels(), list[str]()
        self.files: list[str] = []
        for folder in folders:
            self._list(folder)
        self.count = len(self.files)
        self.batch_size: int | None = None
        self.preprocessor = None if options.preprocessor is None else Preprocessor.load(options.preprocessor)

    def _list(self, folder: Path) -> None:
        hint = f"Put the pictures of each class in a folder of its name, as in {folder}/cat/1.jpg."
        before = len(self.files)
        for path in _files_in(folder):
            name, *below = path.relative_to(folder).parts
            if path.suffix.lower() not in _SUFFIXES:
                self._others += [str(path)] if below else []
            elif not below:
                raise TracefoldError("is in no class's folder", file=path, hint=hint)
            elif name.lower() in _SPLITS and len(below) > 1:
                cause = f"{name!r} holds a folder for each class, so it is no class itself"
                raise TracefoldError(cause, file=folder, hint=f"Name {folder / name} as the data.")
            else:
                self.labels.append(os.fsencode(name).decode(errors="replace"), str(folder / name))
                self.files.append(str(path))
        if len(self.files) == before:
            raise TracefoldError("holds no pictures, tables, .npz or .npy files", file=folder, hint=hint)

    def fit(self, task: Task, forward: Forward) -> Iterator[Note]:
        """Read every picture at the model's size."""
        shapes = {name: kind.shape for name, kind in task.required.items()}
        shape = next(iter(shapes.values()), None) or ()
        channel_axes = [axis for axis in (1, 3) if len(shape) == 4 and shape[axis] in (1, 3)]
        if len(shapes) != 1 or len(shape) != 4 or not (channel_axes or not isinstance(shape[1], int)):
            cause = (
                f"holds pictures, and the model takes no single input of 1 or 3 channels: it has {some(list(shapes))}"
            )
            raise TracefoldError(cause, file=self.label, hint="Save arrays for its inputs in an .npz file.")
        [self._input], self._channel_axis = shapes, next(iter(channel_axes), 1)
        self._takes_bytes = task.required[self._input].dtype.is_integer()
        channels = 1 if shape[self._channel_axis] == 1 else 3
        height, width = (size for axis, size in enumerate(shape) if axis not in (0, self._channel_axis))
        self._steps, size = self._settle(task, channels, (width, height))
        self._shape, self._pixels = (size[1], size[0], channels), Spool(np.uint8)
        for path in self.files:
            self._pixels.append(self._steps.resized(_opened(path, channels), size))
        self.batch_size = max(_BATCH_PIXELS // (size[0] * size[1]), 1)
        if self._others:
            yield NotPictures(self._others)

    def _settle(self, task: Task, channels: int, declared: Sequence[Any]) -> tuple[Preprocessor, tuple[int, int]]:
        """Return the preprocessor, which is the user's, the model's or a plain one, and the pictures' size."""
        stored = metadata(task.model.lazy).get(METADATA_KEY)
        steps = self.preprocessor or (Preprocessor(stored, task.model.label) if stored else None)
        first = _opened(self.files[0], channels).size
        usual = (steps and steps.size) or (first if max(first) <= _USUAL_SIDE else (_USUAL_SIDE, _USUAL_SIDE))
        width, height = (size if isinstance(size, int) else other for size, other in zip(declared, usual, strict=True))
        if steps is None:
            steps = Preprocessor(json.dumps({"size": {"height": height, "width": width}}), task.model.label)
        if steps.size not in (None, (width, height)) or steps.channels not in (1, channels):
            cause = f"does not give what the model takes: {width} x {height} pixels with {channels} channels"
            raise TracefoldError(
                cause, file=self._options.preprocessor or task.model.label, hint="Give the model's own."
            )
        self.preprocessor = steps
        return steps, (width, height)

    def arrays(self, rows: Array) -> dict[str, Array]:
        pixels = np.stack([self._pixels[row].reshape(self._shape) for row in rows])
        values = pixels if self._takes_bytes else self._steps.normalized(pixels)
        return {self._input: np.moveaxis(values, 3, self._channel_axis)}


def _files_in(folder: Path) -> Iterator[Path]:
    """Yield the files under a folder in sorted order, but for those that are hidden or that a system left there."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise unreadable(folder, error) from error
    for path in entries:
        if path.name.startswith(".") or path.name.lower() in _LEFT_BY_SYSTEMS:
            continue
        if not path.is_dir():
            yield path
        elif not folder.resolve().is_relative_to(path.resolve()):  # A link upward would never end.
            yield from _files_in(path)


def _opened(path: str, channels: int) -> Any:
    """Return a picture upright, with that many channels of one byte."""
    library, operations = data_library("PIL.Image"), data_library("PIL.ImageOps")
    try:
        with library.open(path) as file:
            image = operations.exif_transpose(file)
        if image.mode.startswith("I"):  # Converting would clip its 16 bits.
            image = library.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGBA" if image.mode == "P" else image.mode).convert("L" if channels == 1 else "RGB")
    except Exception as error:  # Pillow's decoders raise several classes.
        cause = f"cannot be read as a picture ({brief(error)})"
        raise TracefoldError(cause, file=path, hint="Replace or remove it.") from error
