"""Size, error, time and memory of --weights, beside onnxruntime's own quantizers.

Usage: weights.py CORPUS [minilm|distilgpt2_tied|bert ...]

The text is from the Python Software Foundation's language reference, as Python ships it.
"""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from measure import TRACEFOLD, in_turn, table, usage

DYNAMIC = """
import sys
from onnxruntime.quantization import quantize_dynamic
quantize_dynamic(*sys.argv[1:], per_channel=True, reduce_range=True)
"""  # Without reduce_range, its kernels overflow on processors that lack VNNI.
N_BITS = """
import sys, onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
source, target, block_size = sys.argv[1:]
quantizer = MatMulNBitsQuantizer(
    onnx.load(source), block_size=int(block_size), accuracy_level=4, op_types_to_quantize=("MatMul", "Gather")
)
quantizer.process()
onnx.save(quantizer.model.model, target)
"""
TOPICS = ("debugger", "formatstrings", "string-methods", "exceptions")
_SENTENCES_A_TOPIC, _PASSAGES_A_TOPIC, _PASSAGE_TOKENS = 32, 8, 64
Feed = dict[str, Any]
_OURS = [*TRACEFOLD, "optimize", "SOURCE", "-o", "TARGET", "--weights"]
_N_BITS = [sys.executable, "-c", N_BITS, "OPSET_21", "TARGET"]  # It raises the opset without converting any node.
COMMANDS = {
    "`--weights int8`": [*_OURS, "int8"],
    "`--weights int8 --no-verify`": [*_OURS, "int8", "--no-verify"],
    "`quantize_dynamic`": [sys.executable, "-c", DYNAMIC, "SOURCE", "TARGET"],
    "`--weights int4`": [*_OURS, "int4"],
    "`--weights int4 --no-verify`": [*_OURS, "int4", "--no-verify"],
    "`MatMulNBitsQuantizer`, 4 bits": [*_N_BITS, "32"],
    "`--weights int4 --no-verify --block-size 16`": [*_OURS, "int4", "--no-verify", "--block-size", "16"],
    "`MatMulNBitsQuantizer`, 4 bits, blocks of 16": [*_N_BITS, "16"],
}


@cache
def tokenizer(model: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained(model)


def sentences() -> Iterator[Feed]:
    import numpy as np

    encode = tokenizer("google-bert/bert-base-uncased").encode  # MiniLM has the same vocabulary.
    for topic in TOPICS:
        found = [text for text in re.split(r"(?<=\.) ", " ".join(topics[topic].split())) if 40 < len(text) < 200]
        for ids in (np.array([encode(text).ids]) for text in found[:_SENTENCES_A_TOPIC]):
            yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def passages() -> Iterator[Feed]:
    import numpy as np

    encode = tokenizer("distilbert/distilgpt2").encode
    for topic in TOPICS:
        tokens = encode(" ".join(topics[topic].split())).ids[: _PASSAGES_A_TOPIC * _PASSAGE_TOKENS]
        for ids in np.reshape(tokens[: len(tokens) - len(tokens) % _PASSAGE_TOKENS], (-1, 1, _PASSAGE_TOKENS)):
            yield {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def embedding(output: Any, feed: Feed) -> Any:
    return output[0].mean(0)


def loss(output: Any, feed: Feed) -> Any:
    import numpy as np

    logits, following = output[0, :-1], feed["input_ids"][0, 1:]
    logits = logits - logits.max(1, keepdims=True)
    return (np.log(np.exp(logits).sum(1)) - logits[np.arange(len(following)), following]).mean()


def default_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


@cache
def results(path: Path, is_decoder: bool) -> Any:
    """Return a decoder's loss on each passage, or an encoder's embedding of each sentence."""
    import numpy as np

    session = default_session(path)
    feeds, summary = (passages(), loss) if is_decoder else (sentences(), embedding)
    return np.array([summary(session.run(None, feed)[0], feed) for feed in feeds], np.float64)


def error_and_run_time(source: Path, target: Path) -> list[str]:
    import numpy as np

    is_decoder = "gpt" in source.stem
    want, got = results(source, is_decoder), results(target, is_decoder)
    if is_decoder:
        error = f"perplexity {np.expm1(got.mean() - want.mean()):+.2%}"
    else:
        cosines = (want * got).sum(1) / np.linalg.norm(want, axis=1) / np.linalg.norm(got, axis=1)
        error = f"cosine {cosines.mean():.4f}, at least {cosines.min():.4f}"
    feed = next(passages() if is_decoder else sentences())
    seconds = in_turn({str(path): partial(default_session(path).run, None, feed) for path in (source, target)}, 5)
    return [error, f"{seconds[str(target)] / seconds[str(source)]:.2f}"]


def rows(source: Path) -> Iterator[list[object]]:
    """Yield a row for each tool. The results run in another process, as a child's peak memory starts at this one's."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as runner:
        paths = {"SOURCE": source, "OPSET_21": Path(folder, "opset21.onnx")}
        usage([*TRACEFOLD, "optimize", source, "-o", paths["OPSET_21"], "--opset", 21, "--no-verify"])
        for index, (name, command) in enumerate(COMMANDS.items()):
            if source.stem == "bert" and name.startswith("`--weights") and "--no-verify" not in name:
                continue
            target = Path(folder, f"{index}.onnx")
            used = usage([(paths | {"TARGET": target}).get(word, word) for word in command])
            if not used.succeeded:
                yield [name, "fails", "", "", "", ""]
                continue
            size = f"{target.stat().st_size / source.stat().st_size:.3f}"
            quality = runner.submit(error_and_run_time, source, target).result()
            yield [name, size, *quality, f"{used.seconds:.1f}", f"{used.mebibytes:,.0f}"]


if __name__ == "__main__":
    for model in sys.argv[2:] or ["minilm", "distilgpt2_tied", "bert"]:
        heads = [model, "Size", "Error", "Run time", "Seconds", "Peak MiB"]
        table(heads, rows(Path(sys.argv[1], f"{model}.onnx")))
