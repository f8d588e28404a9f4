"""onnxruntime sessions in this process, with its optimizations on: those that users run and train in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tracefold.errors import TracefoldError
from tracefold.limits import MIB
from tracefold.runtime import cores
from tracefold.runtime.sandbox import explain
from tracefold.runtime_import import ort, require_supported_version
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.reader import ModelFile, on_disk

_SUFFIX = "ExecutionProvider"
_PASSED_IN_MEMORY = 4 * MIB
_GPU_PROVIDERS = ("cuda", "tensorrt")


def resolve_providers(names: str | Sequence[str] | None) -> list[str]:
    """Return the full names of execution providers, such as `CUDAExecutionProvider` for `cuda`."""
    available = ort.get_available_providers()
    spellings = {text.lower(): name for name in available for text in (name, name.removesuffix(_SUFFIX))}
    if isinstance(names, str):
        names = [names]
    elif not names:
        names = ["cpu"]
    providers = []
    for name in names:
        if name.lower() not in spellings:
            raise TracefoldError(f"this onnxruntime has no execution provider {name!r}", hint=_advice(name, available))
        providers.append(spellings[name.lower()])
    return providers


def _advice(name: str, available: Sequence[str]) -> str:
    advice = f"It has {', '.join(available)}."
    if name.lower().removesuffix(_SUFFIX.lower()) in _GPU_PROVIDERS:
        advice += " For that one, run `pip uninstall onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`."
    return advice


@contextmanager
def translated(label: str, doing: str, hint: str = "") -> Iterator[None]:
    """Turn onnxruntime's exceptions, which share no base class, into ours."""
    try:
        yield
    except TracefoldError:
        raise
    except Exception as error:
        raise translate(error, label, doing, hint) from error


def translate(error: Exception, label: str | None, doing: str, hint: str = "") -> TracefoldError:
    return TracefoldError(f"onnxruntime cannot {doing}: {explain(error)}", file=label, hint=hint)


def session_options(alone: bool = False, threads: int | None = None) -> Any:
    """Return the options of a session. `alone` says that no other session will run between the runs of this one."""
    require_supported_version()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or cores.thread_count()
    if not alone:  # Threads that spin after a run take the cores from whichever session runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def create_session(
    lazy: LazyProto,
    label: str,
    providers: Sequence[str],
    alone: bool = False,
    threads: int | None = None,
    memory_pattern: bool = False,
) -> Any:
    """Return a session of a model.

    With `memory_pattern`, onnxruntime takes one block for all values once it has seen the inputs' shapes. The blocks of
    the first run stay too, which nearly doubles the memory of a training step and does not make it faster.
    """
    options = session_options(alone, threads)
    options.enable_mem_pattern = memory_pattern

    def create(model: str | bytes) -> Any:
        return ort.InferenceSession(model, options, providers=list(providers), enable_fallback=False)

    with translated(label, "load it"):
        if sum(map(len, lazy.payloads)) < _PASSED_IN_MEMORY:
            session = create(lazy.to_bytes())
        else:  # A session would keep the bytes for as long as it lives.
            with on_disk(ModelFile(lazy, label)) as path:
                session = create(str(path))
    if providers[0] not in session.get_providers():
        raise TracefoldError(f"{providers[0]} failed to start", file=label, hint="Check its drivers and libraries.")
    return session
