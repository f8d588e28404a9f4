"""The options of training."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from tracefold.options.declaration import EDITING_COMMANDS, NO_COMMAND, OptionGroup, option
from tracefold.options.values import PathLike, Patterns, check, check_range

Loss = Literal["mse", "cross-entropy", "bce", "output"]
Pool = Literal["first", "last", "mean"]
_MOST_CLASSES, _HIGHEST_RANK, _MOST_THREADS = 10**6, 4096, 1024
_UPDATING = ("optimize", "train")
_READING = ("train", "evaluate")
_SCORING = (*EDITING_COMMANDS, "evaluate")
_UNSET: Any = None
AUTO: Any = "auto"  # as the size of a head, until `train` has counted the classes


def _head_size(texts: Sequence[str]) -> object:
    text = texts[-1].strip().lower()
    check(text == AUTO or text.lstrip("+-").isdecimal(), f"{texts[-1]!r} is neither a whole number nor `auto`")
    return AUTO if text == AUTO else int(text)


class StepOptions(OptionGroup):
    """Whether `optimize` and `inspect` prepare a model for training."""

    heading = "Training"

    train: bool = option(False, "Write a training step and its state too.", commands=("optimize", "inspect"))
    step: bool = option(True, "Without it, --train only prints the orders.", needs=("train",))
    steps: int = option(1, "How many steps the count of compiles covers.", "N", least=1, needs=("train",))


class TrainingOptions(OptionGroup):
    """What is trained, on which loss, and how it is updated."""

    heading = "Training"
    commands = EDITING_COMMANDS
    needs = ("train",)

    loss: Loss = option(
        _UNSET,
        "The loss to minimize. `output` is the model's own.",
        "LOSS",
        default_text="mse, or cross-entropy for classes",
        commands=_SCORING,
    )
    output_name: str | None = option(
        None, "The output that the loss reads.", "NAME", default_text="the first of floats", commands=_SCORING
    )
    shift_labels: bool | None = option(
        None, "Predict each next token.", default_text="if the data's target is its tokens", commands=_SCORING
    )
    learn_padding: bool = option(False, "Also train on masked positions, and a table's row of zeros.")
    class_axis: int = option(-1, "The output's axis of classes.", "N", default_text="the last", commands=_SCORING)
    soft_labels: bool = option(False, "The target has a probability for each class.")
    class_weights: Literal["balanced"] | None = option(
        None, "Make each class count as much as any other, however rare.", commands=("train",)
    )
    trainable: Patterns = option((), "Train only these constants.", "GLOB")
    freeze: Patterns = option((), "Do not train these constants.", "GLOB")
    head: int | None = option(
        None, "Add a last layer with N classes. In `train`, `auto` counts them.", "N", parse=_head_size
    )
    head_at: str | None = option(None, "Put the head on this inner value.", "VALUE", needs=("head",))
    pool: Pool | None = option(None, "Reduce positions before the head.", needs=("head",))
    lora: int | None = option(None, "Train only factors beside the weights.", "RANK", least=1, most=_HIGHEST_RANK)
    lora_alpha: float | None = option(
        None, "Scale the factors by X / RANK.", "X", default_text="RANK", is_positive=True, needs=("lora",)
    )
    lora_target: Patterns = option((), "Give factors only to these matrices.", "GLOB", needs=("lora",))
    update_statistics: bool = option(False, "Let BatchNormalization learn its mean and variance.")
    seed: int = option(0, "Seeds new weights, shuffling and dropout.", "N", default_text="0", least=0)
    optimizer: Literal["sgd", "adam", "adamw", "none"] = option(
        "sgd",
        "sgd, adam or adamw. `none` only computes gradients.",
        "NAME",
        default_text="sgd; without --lr and --momentum, `train` picks a recipe",
        commands=_UPDATING,
    )
    lr: float | None = option(
        None, "The first step size.", "X", default_text="0.01 for sgd, else 0.001", least=0, commands=_UPDATING
    )
    lr_decay: float = option(
        1.0, "Multiply the step size by this after each step.", "X", is_positive=True, most=1, commands=_UPDATING
    )
    momentum: float = option(0.0, "Momentum for sgd.", "X", least=0, most=1, commands=_UPDATING)
    weight_decay: float | None = option(
        None,
        "Pull the parameters toward zero.",
        "X",
        default_text="0.01 for adamw, else 0",
        least=0,
        commands=_UPDATING,
    )
    clip_norm: float | None = option(
        None, "Clip gradients to this global norm.", "X", is_positive=True, commands=_UPDATING
    )
    for_own_loop: bool = option(False, "The step is for `train`, which feeds its randomness.", commands=NO_COMMAND)
    legacy_run: bool = option(False, "The run goes on from a checkpoint of version 1 or 2.", commands=NO_COMMAND)

    def check(self) -> None:
        check(self.head != AUTO, "--head auto needs data, which only `train` has", "Give the number of classes.")
        check_range("head", self.head, 1, _MOST_CLASSES)
        for_classes = {
            "--shift-labels": self.shift_labels,
            "--class-axis": self.class_axis != -1,
            "--soft-labels": self.soft_labels,
            "--class-weights": self.class_weights,
        }
        if self.loss is _UNSET:
            has_classes = (self.head or 0) > 1 or any(for_classes.values())
            object.__setattr__(self, "loss", "cross-entropy" if has_classes else "mse")
        for name, is_used in for_classes.items():
            check(self.loss == "cross-entropy" or not is_used, f"{name} needs --loss cross-entropy")
        for name in ("--shift-labels", "--class-weights"):
            check(not (for_classes[name] and self.soft_labels), f"{name} needs class indices, not soft labels")
        check(not self.momentum or self.optimizer == "sgd", "--momentum goes with --optimizer sgd only")
        check(not self.weight_decay or self.optimizer != "none", "--weight-decay needs an optimizer")
        check(not self.update_statistics or self.optimizer != "none", "--update-statistics needs an optimizer")

    @property
    def has_class_indices(self) -> bool:
        return self.loss == "cross-entropy" and not self.soft_labels

    @property
    def lora_scale(self) -> float:
        if self.lora is None or self.lora_alpha is None:
            return 1.0
        return self.lora_alpha / self.lora

    def step_size(self, step: int) -> float:
        first = (0.01 if self.optimizer == "sgd" else 0.001) if self.lr is None else self.lr
        return first * self.lr_decay**step

    @property
    def decay(self) -> float:
        return (0.01 if self.optimizer == "adamw" else 0.0) if self.weight_decay is None else self.weight_decay


class DataOptions(OptionGroup):
    """How tables and pictures become a model's inputs."""

    heading = "Data"
    commands = _READING

    tokenizer: PathLike | None = option(None, "The model's tokenizer.json, for a table of texts.", "FILE")
    text_column: str | None = option(None, "The column of texts.", "NAME", default_text="text or sentence")
    label_column: str | None = option(None, "The column of labels.", "NAME", default_text="label, labels or target")
    max_length: int | None = option(
        None, "Cut texts at N tokens.", "N", default_text="the model's limit, or 2,048", least=2
    )
    preprocessor: PathLike | None = option(
        None, "The model's preprocessor_config.json, for pictures.", "FILE", default_text="resize, and scale to 0..1"
    )


class LoopOptions(OptionGroup):
    """How `tracefold train` goes through the data, and where it saves its progress."""

    heading = "The run"
    commands = ("train",)

    epochs: int = option(1, "Passes over the data.", "N", default_text="the recipe's, or 1", least=1)
    batch_size: int | None = option(
        None,
        "Examples in each batch.",
        "N",
        default_text="the model's fixed size, or 32; fewer for long texts and large pictures",
        least=1,
        commands=_READING,
    )
    accumulate: int = option(1, "Add up the gradients of N batches for each step.", "N", least=1)
    schedule: Literal["constant", "linear", "cosine", "inverse-sqrt"] = option(
        "constant", "How the step size falls: constant, linear, cosine or inverse-sqrt.", "NAME"
    )
    warmup: int = option(0, "Raise the step size from 0 over N steps.", "N", least=0)
    keep_best: bool = option(False, "Write the epoch with the lowest validation loss.")
    patience: int | None = option(None, "Stop after N epochs without a lower validation loss.", "N", least=1)
    checkpoint: PathLike | None = option(
        None, "Save here as epochs end.", "FILE", default_text="TUNED.checkpoint.npz, if the run is stopped"
    )
    resume: bool = option(False, "Go on from the checkpoint.")
    threads: int | None = option(
        None,
        "How many threads onnxruntime uses.",
        "N",
        default_text="one for each core",
        least=1,
        most=_MOST_THREADS,
        commands=_READING,
    )
    provider: str | None = option(
        None, "An execution provider of onnxruntime.", "NAME", default_text="cpu", commands=_READING
    )
    promote: bool = option(True, "Make the step size an input, so that it needs no compile to change.", is_hidden=True)
    lr_function: Callable[[int], float] | None = option(
        None, "The API's `lr`, if it is a function.", commands=NO_COMMAND
    )

    def check(self) -> None:
        is_plain = self.schedule == "constant" and not self.warmup
        check(self.lr_function is None or is_plain, "a function as `lr` does not go with a schedule or a warm-up")
