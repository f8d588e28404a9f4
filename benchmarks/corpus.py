"""Build a corpus of real ONNX models, the way their users get them.

Usage: corpus.py OUT_DIR [NAME...]      (no NAME: every model)

For each model this writes
    OUT_DIR/NAME.onnx          the model, untouched by any optimizer of ours
    OUT_DIR/NAME.inputs.npz    valid sample inputs, keyed by graph input name
    OUT_DIR/NAME.inputs2.npz   the same at other sizes, if it has dynamic axes

Weights come from the Hugging Face hub. It needs the `bench` extra.
"""

from __future__ import annotations

import argparse
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

Feed = dict[str, npt.NDArray[Any]]
# Writes a model to the given path and returns its one or two sample feeds.
Builder = Callable[[Path], list[Feed]]
# Input name -> {axis: symbolic name}.
Axes = dict[str, dict[int, str]]

OPSET = 18
BERT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
MASKED_INPUTS = ("input_ids", "attention_mask")


def text_feeds(names: tuple[str, ...], vocab: int) -> list[Feed]:
    """Token inputs at two sizes. The last row is padded, so the mask matters."""
    rng = np.random.default_rng(0)
    feeds = []
    for shape in [(2, 16), (3, 27)]:
        mask = np.ones(shape, np.int64)
        mask[-1, -5:] = 0
        feed = {
            "input_ids": rng.integers(1, vocab, shape, dtype=np.int64),
            "attention_mask": mask,
            "token_type_ids": rng.integers(0, 2, shape, dtype=np.int64),
        }
        feeds.append({name: feed[name] for name in names})
    return feeds


def float_feeds(name: str, *shapes: tuple[int, ...]) -> list[Feed]:
    """One feed of standard normal values for each shape."""
    rng = np.random.default_rng(0)
    return [{name: rng.standard_normal(shape, dtype=np.float32)} for shape in shapes]


def export(model: Any, output: str, feeds: list[Feed], path: Path, *, dynamo: bool, **options: Any) -> list[Feed]:
    """Export field `output` of a PyTorch model's result, tracing the first feed.

    Axes on which the two feeds differ become dynamic: axis 0 is "batch" and
    any other is "sequence". `options` go to `torch.onnx.export`.
    """
    import torch  # Imported late: the ready-made models do not need it.

    first, second = feeds
    names = list(first)
    axes: Axes = {
        name: {
            axis: "sequence" if axis else "batch"
            for axis, size in enumerate(first[name].shape)
            if size != second[name].shape[axis]
        }
        for name in names
    }

    class SingleOutput(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(names, inputs, strict=True)))[output]

    if dynamo:
        options |= {"dynamic_shapes": (tuple(axes.values()),), "optimize": False, "external_data": False}
    else:
        options |= {"dynamic_axes": axes}
    torch.onnx.export(
        SingleOutput().eval(),
        tuple(torch.from_numpy(value) for value in first.values()),
        str(path),
        input_names=names,
        output_names=[output],
        opset_version=OPSET,
        dynamo=dynamo,
        verbose=False,
        **options,
    )
    return feeds


def download(repo: str, filename: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repo, filename), path)


def pretrained(class_name: str, repo: str, **config: Any) -> Any:
    import transformers

    return getattr(transformers, class_name).from_pretrained(repo, **config)


def minilm(path: Path) -> list[Feed]:
    download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", path)
    return text_feeds(BERT_INPUTS, 30522)


def minilm_int8(path: Path) -> list[Feed]:
    download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", path)
    return text_feeds(BERT_INPUTS, 30522)


def piper(path: Path) -> list[Feed]:
    """Text to speech. Has RandomNormalLike nodes, which must never be folded.

    `scales` is (noise, length, duration noise). Zero noise makes the output
    repeatable, and so also hides an optimizer that freezes the random nodes.
    """
    download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", path)
    rng = np.random.default_rng(0)
    return [
        {
            "input": rng.integers(1, 100, (batch, length), dtype=np.int64),
            "input_lengths": np.full(batch, length, np.int64),
            "scales": np.array([0, 1, 0], np.float32),
        }
        for batch, length in [(1, 20), (2, 33)]
    ]


def resnet50(path: Path) -> list[Feed]:
    model = pretrained("ResNetForImageClassification", "microsoft/resnet-50")
    feeds = float_feeds("pixel_values", (1, 3, 224, 224), (3, 3, 224, 224))
    return export(model, "logits", feeds, path, dynamo=False, do_constant_folding=False)


def distilgpt2(path: Path, **options: Any) -> list[Feed]:
    """By default the exporter stores the tied embedding twice, once transposed."""
    model = pretrained("GPT2LMHeadModel", "distilbert/distilgpt2", use_cache=False)
    return export(model, "logits", text_feeds(MASKED_INPUTS, 50257), path, dynamo=False, **options)


def distilgpt2_tied(path: Path) -> list[Feed]:
    """Stores the embedding once. Folding the Transpose that reads it adds 154 MB."""
    return distilgpt2(path, do_constant_folding=False)


def vit(path: Path) -> list[Feed]:
    model = pretrained("ViTForImageClassification", "google/vit-base-patch16-224")
    # The dynamo exporter would take a traced size of 1 for a fixed one.
    feeds = float_feeds("pixel_values", (2, 3, 224, 224), (1, 3, 224, 224))
    return export(model, "logits", feeds, path, dynamo=True)


def bert(path: Path) -> list[Feed]:
    model = pretrained("BertModel", "google-bert/bert-base-uncased")
    return export(model, "last_hidden_state", text_feeds(BERT_INPUTS, 30522), path, dynamo=False)


def t5_encoder(path: Path) -> list[Feed]:
    model = pretrained("T5EncoderModel", "google-t5/t5-small")
    return export(model, "last_hidden_state", text_feeds(MASKED_INPUTS, 32000), path, dynamo=False)


def whisper_tiny(path: Path) -> list[Feed]:
    """The encoder only."""
    model = pretrained("WhisperModel", "openai/whisper-tiny").encoder
    feeds = float_feeds("input_features", (2, 80, 3000), (1, 80, 3000))
    return export(model, "last_hidden_state", feeds, path, dynamo=True)


def main(builders: Mapping[str, Builder], description: str | None) -> int:
    """Build the models named on the command line; return 1 if any failed."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out_dir", type=Path, metavar="OUT_DIR")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(builders))
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in builders]:
        parser.error(f"unknown model: {', '.join(unknown)}")

    args.out_dir.mkdir(parents=True, exist_ok=True)
    status = 0
    for name in args.names or builders:
        # Renamed last, so that NAME.onnx is only ever complete and has its inputs.
        partial = args.out_dir / f"{name}.partial"
        try:
            feeds = builders[name](partial)
        except Exception as error:  # One broken export should not cost the others.
            partial.unlink(missing_ok=True)
            print(f"{name}: FAILED: {error!r}", file=sys.stderr)
            status = 1
            continue
        for suffix, feed in zip(["inputs", "inputs2"], feeds, strict=False):
            np.savez(args.out_dir / f"{name}.{suffix}.npz", allow_pickle=False, **feed)
        path = partial.replace(args.out_dir / f"{name}.onnx")
        print(f"{name}: {path.stat().st_size:,} bytes", flush=True)
    return status


if __name__ == "__main__":
    models = [minilm, minilm_int8, piper, resnet50, distilgpt2, distilgpt2_tied, vit, bert, t5_encoder, whisper_tiny]
    sys.exit(main({build.__name__: build for build in models}, __doc__))
