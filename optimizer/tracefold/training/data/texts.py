"""The texts of some tables as tokens, which are cut and padded to suit a model."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from tracefold.errors import TracefoldError, brief, some, unreadable
from tracefold.events import Note
from tracefold.options import PathLike
from tracefold.options.training import DataOptions
from tracefold.training.data.batch_axis import Forward
from tracefold.training.data.batching import Lengths
from tracefold.training.data.classes import Labels
from tracefold.training.data.extra import data_library
from tracefold.training.data.spool import Spool
from tracefold.training.data.tables import read_rows
from tracefold.training.data.task import Task
from tracefold.training.step.padding import MASK_NAME
from tracefold.training.target import IGNORED
from tracefold.weights.blocks import Array

_ROWS_AT_A_TIME = 256
_MOST_TOKENS = 2048  # of one text, unless --max-length allows more
_BATCH_TOKENS, _BATCH_TOKENS_OF_LANGUAGE_MODEL = 4096, 2048  # The latter has a logit for each word at each of them.
_PADDING_LEEWAY = 0.05  # of the task's leeway


class TextsCut(Note):
    source: str
    count: int
    limit: int
    template = "{count:,} of the texts in {source} are longer than {limit:,} tokens, and are cut there"


class Texts:
    """The tokens and labels of some tables. `fit` must be called before `arrays`."""

    def __init__(self, paths: Sequence[Path], options: DataOptions, reads_labels: bool) -> None:
        self.label = ", ".join(map(str, paths[:3])) + (" and others" if paths[3:] else "")
        if options.tokenizer is None:
            hint = "Pass the model's own with --tokenizer tokenizer.json."
            raise TracefoldError("is a table, whose texts need a tokenizer", file=self.label, hint=hint)
        self.labels, self._tokens, self._options = Labels(), Spool(np.int32), options
        self.files, self.highest_token = paths, 0
        tokenizer = _load_tokenizer(options.tokenizer)
        self._read(paths, tokenizer, reads_labels)
        self.count = len(self._tokens)
        self._pad = next(filter(None, map(tokenizer.token_to_id, ["[PAD]", "<pad>"])), 0)
        self._closing = _closing_tokens(tokenizer)
        self.lengths: Lengths | None = None
        self.batch_size: int | None = None

    def _read(self, paths: Sequence[Path], tokenizer: Any, reads_labels: bool) -> None:
        rows = chain.from_iterable(read_rows(path, self._options, reads_labels) for path in paths)
        unlabelled = None
        while block := list(islice(rows, _ROWS_AT_A_TIME)):
            try:
                encodings = tokenizer.encode_batch([row.text for row in block])
            except Exception as error:  # The library raises plain exceptions.
                cause = f"cannot tokenize {self.label}: {brief(error)}"
                raise TracefoldError(cause, file=self._options.tokenizer, hint="Use the model's own.") from error
            for row, ids in zip(block, (each.ids for each in encodings), strict=True):
                if not ids:
                    raise TracefoldError("its text has no tokens", file=row.place, hint="Correct or delete the row.")
                self._tokens.append(ids)
                self.highest_token = max(self.highest_token, max(ids))
                if row.label is None:
                    unlabelled = unlabelled or row.place
                else:
                    self.labels.append(row.label, row.place)
        if unlabelled and self.labels:
            raise TracefoldError("has no label, as other rows do", file=unlabelled, hint="Give it one.")

    def fit(self, task: Task, forward: Forward) -> Iterator[Note]:
        """Find out how long the model lets a text be, and whether it may be padded."""
        if task.tokens is None:
            cause = f"holds texts, and no one input of the model takes tokens: it has {some(list(task.required))}"
            raise TracefoldError(cause, file=self.label, hint="Save arrays for its inputs in an .npz file.")
        self._task, self._input, sizes = task, task.tokens, self._tokens.sizes()
        batch, fixed = (size if isinstance(size, int) else None for size in task.required[task.tokens].shape or "..")
        self._width, longest = fixed, min(int(sizes.max()), self._options.max_length or fixed or _MOST_TOKENS)
        self._limit = min(longest, fixed) if fixed else self._most_tokens(forward, batch or 1, longest)
        if fixed is None:
            may_pad = sizes.min() >= self._limit or self._padding_is_harmless(forward, batch or 1, int(sizes.argmin()))
            self.lengths = Lengths(np.minimum(sizes, self._limit), may_pad)
        budget = _BATCH_TOKENS_OF_LANGUAGE_MODEL if task.options.shift_labels else _BATCH_TOKENS
        self.batch_size = max(budget // (fixed or self._limit), 1)
        if cut := int((sizes > self._limit).sum()):
            yield TextsCut(self.label, cut, self._limit)

    def arrays(self, rows: Array) -> dict[str, Array]:
        """Return the inputs for some examples, padded to the longest, with a language model's target."""
        texts = [self._cut(self._tokens[row]) for row in rows]
        arrays, is_token = self._padded(texts, self._width or max(map(len, texts)))
        if self._task.options.shift_labels and self._task.target:
            arrays[self._task.target] = np.where(is_token, arrays[self._input], IGNORED)
        return arrays

    def _cut(self, tokens: Array) -> Array:
        if len(tokens) <= self._limit:
            return tokens
        closing = min(self._closing, self._limit - 1)
        return np.concatenate([tokens[: self._limit - closing], tokens[len(tokens) - closing :]])

    def _padded(self, texts: Sequence[Array], width: int) -> tuple[dict[str, Array], Array]:
        """Return the model's tokens and mask for some texts, and which positions are no padding."""
        types = {name: kind.dtype.numpy() for name, kind in self._task.required.items()}
        is_token = np.arange(width) < np.array([[len(text)] for text in texts])
        tokens = np.full(is_token.shape, self._pad, types[self._input])
        tokens[is_token] = np.concatenate(texts)
        masks = filter(MASK_NAME.fullmatch, self._task.can_make([self._input]))
        return {self._input: tokens} | {name: is_token.astype(types[name]) for name in masks}, is_token

    def _most_tokens(self, forward: Forward, batch: int, longest: int) -> int:
        """Return the greatest length up to `longest` at which the model runs. Its file does not say."""

        def fails(length: int) -> bool:
            return forward(self._padded([self._tokens[0][:1].repeat(length)] * batch, length)[0]) is None

        if not fails(longest):
            return longest
        powers = (1 << exponent for exponent in reversed(range((longest - 1).bit_length())))
        runs = next((length for length in powers if not fails(length)), None)
        if runs is None:  # The fault is another, which the checks will name.
            return longest
        return runs if fails(runs + 1) else bisect_left(range(longest), True, lo=runs + 2, key=fails) - 1

    def _padding_is_harmless(self, forward: Forward, batch: int, row: int) -> bool:
        """Return whether a text gets the same output with and without padding, which takes a mask or causality."""
        text = self._tokens[row]
        widths = (len(text), min(2 * len(text), self._limit))
        alone, padded = (forward(self._padded([text] * batch, width)[0]) for width in widths)
        if alone is None or padded is None:
            return False
        difference = np.abs(padded[tuple(map(slice, alone.shape))].astype(np.float64) - alone).max()
        return bool(difference <= _PADDING_LEEWAY * self._task.leeway * np.abs(alone).max())


def _load_tokenizer(given: PathLike) -> Any:
    """Return a tokenizer that neither pads nor cuts, whatever its file says."""
    path, library = Path(given, "tokenizer.json") if Path(given).is_dir() else Path(given), data_library("tokenizers")
    try:
        settings = json.loads(path.read_bytes()) | {"padding": None, "truncation": None}
        tokenizer = library.Tokenizer.from_str(json.dumps(settings))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # transformers needs one before 1.0
    except OSError as error:
        raise unreadable(path, error) from error
    except Exception as error:  # The library raises plain exceptions.
        hint = "Give the tokenizer.json that is published with the model."
        raise TracefoldError(f"is not a tokenizer ({brief(error)})", file=path, hint=hint) from error


def _closing_tokens(tokenizer: Any) -> int:
    """Return how many special tokens end each text, such as BERT's [SEP]. A cut text keeps them."""
    word = tokenizer.id_to_token(tokenizer.get_vocab_size() // 2) or "a"
    plain, framed = (tokenizer.encode(word, add_special_tokens=adds).ids for adds in (False, True))
    return next((index for index, token in enumerate(framed[::-1]) if [token] == plain[-1:]), 0)
