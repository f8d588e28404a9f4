"""Turns a picture into a model's input, as a `preprocessor_config.json` of Hugging Face describes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tracefold.errors import TracefoldError, brief, unreadable
from tracefold.options import PathLike
from tracefold.weights.blocks import Array

METADATA_KEY = "preprocessor_config"
_STEPS = ("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb", "do_flip_channel_order")
_SETTINGS = ("size", "crop_size", "crop_pct", "resample", "rescale_factor", "image_mean", "image_std")
_BILINEAR, _FILTERS = 2, 6  # as Pillow numbers them
_LONGEST_SIDE = 8192
_UNCROPPED_SIZE = 384  # From this size on, ConvNeXt's preprocessor ignores `crop_pct`.


class Preprocessor:
    """The steps from a picture to an input: resize, crop, rescale and normalize."""

    def __init__(self, text: str | bytes, label: object) -> None:
        try:
            config = {key: value for key, value in json.loads(text).items() if value is not None}
            self._read(config)
        except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
            cause = f"is not a configuration for pictures that tracefold can follow ({brief(error)})"
            raise TracefoldError(cause, file=label, hint="Give the model's preprocessor_config.json.") from error
        self.as_metadata = json.dumps({key: config[key] for key in (*_STEPS, *_SETTINGS) if key in config})

    @staticmethod
    def load(given: PathLike) -> Preprocessor:
        path = Path(given, "preprocessor_config.json") if Path(given).is_dir() else Path(given)
        try:
            return Preprocessor(path.read_bytes(), path)
        except OSError as error:
            raise unreadable(path, error) from error

    def _read(self, config: Mapping[str, Any]) -> None:
        if unknown := [key for key, value in config.items() if key.startswith("do_") and value and key not in _STEPS]:
            raise ValueError(f"it asks for {unknown[0]}")
        if not config.keys() & {*_STEPS, *_SETTINGS}:
            raise ValueError("it has no size, mean or scale")
        self._crop = _size(config["crop_size"]) if config.get("do_center_crop", "crop_size" in config) else None
        size = config.get("size") if config.get("do_resize", True) else None
        if isinstance(size, int) and (self._crop or "crop_pct" in config):
            size = {"shortest_edge": size}
        self._edge = _size(size["shortest_edge"])[0] if isinstance(size, dict) and "shortest_edge" in size else None
        self._size = None if size is None or self._edge else _size(size)
        if self._edge and "crop_pct" in config and self._edge >= _UNCROPPED_SIZE:
            self._size, self._edge = _size(self._edge), None
        elif self._edge and "crop_pct" in config:
            self._crop, self._edge = self._crop or _size(self._edge), _size(int(self._edge / config["crop_pct"]))[0]
        self._resample = range(_FILTERS).index(config.get("resample", _BILINEAR))
        self._scale = float(config.get("rescale_factor", 1 / 255)) if config.get("do_rescale", True) else 1.0
        normalizes = config.get("do_normalize", "image_mean" in config)
        statistics = (config["image_mean"], config["image_std"]) if normalizes else (0, 1)
        self._mean, self._deviation = (np.array(each, np.float32).reshape(-1) for each in statistics)
        self._flips = config.get("do_flip_channel_order", False)

    @property
    def size(self) -> tuple[int, int] | None:
        """The width and height of every result, if the configuration settles them."""
        return self._crop or self._size or (_size(self._edge) if self._edge else None)

    @property
    def channels(self) -> int:
        """The number of channels that it has statistics for. One serves for all."""
        return max(len(self._mean), len(self._deviation))

    def resized(self, image: Any, size: tuple[int, int]) -> Any:
        """Return a picture resized and cropped. `size` is for where the configuration leaves that open."""
        if self._edge:
            short = min(image.size)
            scaled = [self._edge if side == short else int(self._edge * side / short) for side in image.size]
            image = image.resize(scaled, self._resample)
        elif self._size or not self._crop:
            image = image.resize(self._size or size, self._resample)
        left, top = ((side - kept) // 2 for side, kept in zip(image.size, size, strict=True))
        return image.crop((left, top, left + size[0], top + size[1]))

    def normalized(self, pixels: Array) -> Array:
        """Return the values for some pictures of bytes with channels last."""
        values: Array = (pixels * np.float32(self._scale) - self._mean) / self._deviation
        return values[..., ::-1] if self._flips else values


def _size(given: Any) -> tuple[int, int]:
    """Return a width and a height, from one number, a pair or an object."""
    if isinstance(given, dict):
        given = given["height"], given["width"]
    height, width = (given, given) if isinstance(given, int) else given
    if not all(isinstance(side, int) and 0 < side <= _LONGEST_SIDE for side in (height, width)):
        raise ValueError(f"sizes are 1 to {_LONGEST_SIDE:,}")
    return width, height
