"""The child process in which `sandbox` runs models. It is a script, and imports nothing of tracefold's."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import pickle
import signal
import sys
from contextlib import suppress
from typing import Any

import onnxruntime as ort

_NUMPY_LACKS = ("bfloat16", "float8", "float6", "float4", "int4", "int2")


def _limit_memory(more: int) -> None:
    if sys.platform == "linux":
        import resource

        with suppress(OSError, ValueError), open("/proc/self/statm") as status:
            now = int(status.read().split()[5]) * resource.getpagesize()
            stacks = (os.cpu_count() or 1) << 24
            _, hard = resource.getrlimit(resource.RLIMIT_DATA)
            soft = now + stacks + more
            resource.setrlimit(resource.RLIMIT_DATA, (soft if hard < 0 else min(soft, hard), hard))


def _open(model: str | bytes, threads: int) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # Run the graph as it is written.
    options.enable_mem_reuse = False  # Reuse trusts declared shapes, which may be stale.
    options.enable_mem_pattern = options.enable_cpu_mem_arena = False
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def _run(session: Any, feed: dict[str, Any]) -> dict[str, Any]:
    """Types that numpy lacks travel both ways as (ONNX element type, shape, bytes)."""
    outputs = session.get_outputs()
    names = [output.name for output in outputs]
    raw = [output.type.startswith("tensor") and any(t in output.type for t in _NUMPY_LACKS) for output in outputs]
    if not any(raw) and not any(isinstance(value, tuple) for value in feed.values()):
        return dict(zip(names, session.run(names, feed), strict=True))
    results = session.run_with_ort_values(names, {name: _wrap(value) for name, value in feed.items()})
    return {name: _unwrap(value) if r else value.numpy() for name, value, r in zip(names, results, raw, strict=True)}


def _wrap(value: Any) -> Any:
    if not isinstance(value, tuple):
        return ort.OrtValue.ortvalue_from_numpy(value)
    element_type, shape, data = value
    wrapped = ort.OrtValue.ortvalue_from_shape_and_type(list(shape), element_type)
    ctypes.memmove(wrapped.data_ptr(), data, min(len(data), wrapped.tensor_size_in_bytes()))
    return wrapped


def _unwrap(value: Any) -> tuple[int, list[int], bytes]:
    size = value.tensor_size_in_bytes()
    return value.element_type(), value.shape(), ctypes.string_at(value.data_ptr(), size) if size else b""


def _serve(request: dict[str, Any], state: dict[str, Any]) -> Any:
    if "model" in request:
        state.clear()
        if request["model"] is not None:
            _limit_memory(request["memory"])
            ort.set_seed(request["seed"])
            state["session"] = _open(request["model"], request["threads"])
        return None
    _limit_memory(request["memory"])
    results = _run(state["session"], request["feed"])
    most = request["most_bytes"]
    return {name: None if most and getattr(r, "nbytes", 0) > most else r for name, r in results.items()}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    ort.set_default_logger_severity(4)
    state: dict[str, Any] = {}
    with suppress(EOFError):
        while True:
            request = pickle.load(sys.stdin.buffer)
            faulthandler.dump_traceback_later(request["seconds"], exit=True)  # works without the GIL
            reply: tuple[Any, str | None]
            try:
                reply = (_serve(request, state), None)
            except Exception as error:
                reply = (None, str(error) or type(error).__name__)
            faulthandler.cancel_dump_traceback_later()
            pickle.dump(reply, replies, protocol=5)
            replies.flush()
            del request, reply


if __name__ == "__main__":
    main()
