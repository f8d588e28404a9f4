"""The reports as records. Each field is a key of the JSON, in the same order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from tracefold.events import Event, Reason, Suggestion
from tracefold.passes.float16 import KeptFloat32
from tracefold.passes.folding import NotFolded
from tracefold.passes.quantization import Quantized
from tracefold.variants import SizesTaken
from tracefold.verify.verdict import Status

if TYPE_CHECKING:  # A run that does not train does not load that package.
    from tracefold.training.records import Epoch, ModuleSize, StepNames

VERSION = 1
_T = TypeVar("_T")


@dataclass(frozen=True)
class BeforeAfter(Generic[_T]):
    """A figure of the source, and the same of the result."""

    before: _T
    after: _T


@dataclass(frozen=True)
class Compiles:
    """How many compiles a backend needs for the sources, and for the results."""

    before: int
    after: int
    promotion_would_save: int


@dataclass(frozen=True, kw_only=True)
class TrainingEntry:
    """What `optimize --train` has written for one model."""

    step: str | None
    state: str | None
    parameters: list[str]
    output: str
    loss: str
    optimizer: str
    learning_rate: float
    lr_decay: float
    steps: int
    names: StepNames | None
    modules: list[ModuleSize]
    untied: list[str]


@dataclass(frozen=True, kw_only=True)
class ModelEntry:
    """What `optimize` has done to one model."""

    source: str
    output: str | None
    feeds: str | None
    program: str
    compiled: bool
    reasons: Sequence[Reason]  # In the JSON they are one sentence, `reason`.
    promoted: list[str]
    dynamic_axes: dict[str, dict[str, str]]  # input -> axis -> its name
    sizes: SizesTaken | None
    inserted: list[str]
    nodes: BeforeAfter[int]
    bytes: BeforeAfter[int]
    verified: Status
    verification: str
    max_error: float | None
    ops: BeforeAfter[dict[str, int]]
    rules: dict[str, int]
    left: list[NotFolded]
    kept_float32: list[KeptFloat32]
    quantized: list[Quantized]
    notes: Sequence[Event]
    producer: str
    training: TrainingEntry | None
    metadata: dict[str, str] | None  # The JSON has this key only if the program's file lacks some of it.


@dataclass(frozen=True, kw_only=True)
class OptimizeReport:
    """The report of `optimize`."""

    version: int = VERSION
    compiles: Compiles
    models: list[ModelEntry]
    training: TrainingEntry | None
    suggestions: Sequence[Suggestion]
    error: str | None
    failed_check: Literal["verification", "max_compiles"] | None


@dataclass(frozen=True, kw_only=True)
class TrainReport:
    """The report of `train`."""

    version: int = VERSION
    source: str
    output: str | None
    sessions: int
    compiles: BeforeAfter[int]
    loss: str
    optimizer: str
    picked: dict[str, object]  # the options that `train` chose, as the user named no optimizer or step size
    examples: int
    validation_examples: int
    classes: list[str]  # their names, if the labels are no indices
    class_weights: list[float] | None
    made_inputs: list[str]  # those that the data lacks
    batch_size: int
    accumulate: int
    dropped_per_epoch: int
    steps: int
    resumed_at: int
    stopped: str | None  # why the run ended before its last epoch
    seconds: float
    verified: Status
    verification: str
    epochs: list[Epoch]
    best_epoch: int | None
    losses: list[float]
    parameters: list[str]
    modules: list[ModuleSize]
    untied: list[str]
    shift_labels: bool
    mask: str | None  # the input that took padded positions out of the loss
    padding_rows: dict[str, int]  # by table
    quantized: list[Quantized]
    notes: Sequence[Event]


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The report of `evaluate`. The JSON leaves out what is None."""

    version: int = VERSION
    source: str
    examples: int
    loss: float
    loss_function: str
    accuracy: float | None
    perplexity: float | None
    classes: list[str] | None
    confusion: list[list[int]] | None  # [true class][predicted class]
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class RunEntry:
    """How one model of `run` was compiled, and how long it took."""

    source: str
    structure: str
    compiled: bool
    cache_hit: bool  # whether its program was loaded from the cache folder
    reason: str | None
    promoted: list[str]
    compile_seconds: float
    run_seconds: float
    outputs: str | None


@dataclass(frozen=True)
class PromotionCost:
    """The time of one run with constants baked in, and with them fed."""

    structure: str
    baked_seconds: float
    promoted_seconds: float


@dataclass(frozen=True, kw_only=True)
class RunReport:
    """The report of `run`."""

    version: int = VERSION
    backend: str
    sessions: int  # compiles and cache hits
    hits: int  # models that found their session in memory
    compiles: int
    cache_hits: int
    compile_seconds: float
    run_seconds: float
    promotion_cost: list[PromotionCost]
    models: list[RunEntry]
