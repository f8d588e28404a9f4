"""Writes the data for the examples of the training page into the working folder.

Usage: python sample_models/recipe_data.py digits|sentences|texts

The digits are the UCI optical digits by E. Alpaydin and C. Kaynak, as scikit-learn ships them. The sentences and texts
are from the Python Software Foundation's language reference, as Python ships it. Every fifth example is held out.
"""

from __future__ import annotations

import csv
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

SENTENCE_TOPICS = ("debugger", "formatstrings", "string-methods", "exceptions")
TEXT_TOPICS = ("debugger", "string-methods")
_MOST_SENTENCES, _HELD_OUT = 100, 5


def split(stem: str, examples: list[Any]) -> dict[str, list[Any]]:
    """Return the examples to train on and those to test on, by the stem of their file."""
    kept = [example for index, example in enumerate(examples) if index % _HELD_OUT]
    return {stem: kept, f"{stem}.test": examples[::_HELD_OUT]}


def digits() -> None:
    """Write the folders `digits` and `digits.test`, with a folder of pictures for each digit."""
    from PIL import Image
    from sklearn.datasets import load_digits

    loaded = load_digits()
    for index, (pixels, label) in enumerate(zip(loaded.images, loaded.target, strict=True)):
        folder = Path("digits" if index % _HELD_OUT else "digits.test", str(label))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).round().astype("uint8")).save(folder / f"{index:04}.png")


def sentences_of(topic: str) -> list[str]:
    return [text for text in re.split(r"(?<=\.) ", " ".join(topics[topic].split())) if 40 < len(text) < 200]


def sentences() -> None:
    """Write `sentences.csv` and `sentences.test.csv`. A sentence's label is the topic that it stands in."""
    rows = [(text, topic) for topic in SENTENCE_TOPICS for text in sentences_of(topic)[:_MOST_SENTENCES]]
    for stem, part in split("sentences", rows).items():
        with Path(f"{stem}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *part])


def texts() -> None:
    """Write two chapters as `TOPIC.txt` and `TOPIC.test.txt`, with a paragraph on each line."""
    for topic in TEXT_TOPICS:
        paragraphs = [" ".join(paragraph.split()) for paragraph in topics[topic].split("\n\n")]
        for stem, part in split(topic, paragraphs).items():
            Path(f"{stem}.txt").write_text("\n".join(part), encoding="utf-8")


if __name__ == "__main__":
    {"digits": digits, "sentences": sentences, "texts": texts}[sys.argv[1]]()
