"""Tunes MiniLM on a CSV file with the Trainer of transformers, and saves it.

Usage: trainer_peer.py DATA.csv OUTPUT RECIPE [RANK]

RECIPE is the JSON of what tracefold picked. As in the export, there is no dropout, and the head reads the mean.
"""

from __future__ import annotations

import csv
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Classifier(torch.nn.Module):  # type: ignore[misc]
    """MiniLM with a linear layer on the mean of its tokens."""

    def __init__(self, classes: int, rank: int | None = None) -> None:
        super().__init__()
        settings = {"add_pooling_layer": False, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        self.encoder: Any = transformers.AutoModel.from_pretrained(MINILM, **settings)
        if rank is not None:
            from peft import LoraConfig, get_peft_model

            self.encoder = get_peft_model(
                self.encoder, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
            )
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, classes)

    def forward(self, input_ids: Any, attention_mask: Any, labels: Any) -> dict[str, Any]:
        states, mask = self.encoder(input_ids, attention_mask).last_hidden_state, attention_mask[..., None]
        logits = self.head((states * mask).sum(1) / mask.sum(1))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def read_examples(path: str, tokenizer: Any) -> list[dict[str, Any]]:
    with Path(path).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    names = sorted({row["label"] for row in rows})
    return [{"input_ids": tokenizer(row["text"])["input_ids"], "labels": names.index(row["label"])} for row in rows]


def main(data: str, output: str, picked: str, rank: str | None = None) -> None:
    recipe, tokenizer = json.loads(picked), transformers.AutoTokenizer.from_pretrained(MINILM)
    examples = read_examples(data, tokenizer)
    arguments = transformers.TrainingArguments(
        output,
        per_device_train_batch_size=32,
        train_sampling_strategy="group_by_length",
        num_train_epochs=recipe["epochs"],
        learning_rate=recipe["lr"],
        lr_scheduler_type=recipe["schedule"],
        warmup_steps=recipe["warmup"],
        max_grad_norm=recipe["clip_norm"],
        weight_decay=0.01,
        save_strategy="no",
        use_cpu=True,
    )
    model = Classifier(len({example["labels"] for example in examples}), None if rank is None else int(rank))
    trainer = transformers.Trainer(model, arguments, transformers.DataCollatorWithPadding(tokenizer), examples)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
