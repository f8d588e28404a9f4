"""Writes the data for the examples of the training page into the working folder.

Usage: python sample_models/recipe_data.py digits|sentences|texts

The digits are the UCI optical digits by E. Alpaydin and C. Kaynak, as scikit-learn ships them. The sentences and texts
are from the Python Software Foundation's language reference, as Python ships it; they take transformers to tokenize.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from pydoc_data.topics import topics
from typing import Any

import numpy as np

SENTENCE_TOPICS = ("debugger", "formatstrings", "string-methods", "exceptions")
TEXT_TOPICS = ("debugger", "string-methods")
_MOST_SENTENCES, _SENTENCE_TOKENS, _TEXT_TOKENS, _PASSAGES = 100, 32, 64, 48


def save_split(name: str, arrays: Mapping[str, Any]) -> None:
    """Every fifth example is held out."""
    is_held_out = np.arange(len(arrays["target"])) % 5 == 0
    np.savez(f"{name}.npz", **{key: array[~is_held_out] for key, array in arrays.items()})
    np.savez(f"{name}.test.npz", **{key: array[is_held_out] for key, array in arrays.items()})


def digits() -> None:
    from sklearn.datasets import load_digits

    loaded = load_digits()
    save_split("digits", {"image": (loaded.images[:, None] / 16).astype(np.float32), "target": loaded.target})


def tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def sentences() -> None:
    """A sentence's label is the topic that it stands in."""
    texts, labels = [], []
    for label, topic in enumerate(SENTENCE_TOPICS):
        found = [text for text in re.split(r"(?<=\.) ", " ".join(topics[topic].split())) if 40 < len(text) < 200]
        texts += found[:_MOST_SENTENCES]
        labels += [label] * len(found[:_MOST_SENTENCES])
    encode = tokenizer("sentence-transformers/all-MiniLM-L6-v2")
    tokens = encode(texts, padding="max_length", truncation=True, max_length=_SENTENCE_TOKENS, return_tensors="np")
    save_split("sentences", {**tokens, "target": np.array(labels)})


def texts() -> None:
    encode = tokenizer("distilbert/distilgpt2")
    for topic in TEXT_TOPICS:
        tokens = encode(" ".join(topics[topic].split()), truncation=True, max_length=_PASSAGES * _TEXT_TOKENS)
        passages = np.reshape(tokens["input_ids"], (-1, _TEXT_TOKENS))
        np.savez(f"{topic}.npz", input_ids=passages, attention_mask=np.ones_like(passages), target=passages)


if __name__ == "__main__":
    {"digits": digits, "sentences": sentences, "texts": texts}[sys.argv[1]]()
