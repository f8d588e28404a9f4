"""The summary of `evaluate`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from heapq import nlargest

from tracefold.report.records import Evaluation
from tracefold.report.view import Block, Line, Table

_MOST_COLUMNS = 12


def evaluation_findings(report: Evaluation) -> Iterator[Block]:
    """Yield a classifier's confusion matrix, and the figures."""
    if report.confusion is not None:
        yield _confusion(report.confusion, report.classes or list(map(str, range(len(report.confusion)))))
    yield Line(f"Examples: {report.examples:,}")
    yield Line(f"Loss ({report.loss_function}): {report.loss:.5g}")
    if report.accuracy is not None:
        yield Line(f"Accuracy: {report.accuracy:.1%}", "bold")
    if report.perplexity is not None:
        yield Line(f"Perplexity: {report.perplexity:.5g}", "bold")


def _confusion(counts: Sequence[Sequence[int]], names: Sequence[str]) -> Table:
    """Return the confusion matrix of the classes that occur or, if those are many, its commonest mistakes."""
    pairs = [(count, true, other) for true, row in enumerate(counts) for other, count in enumerate(row) if count]
    shown = sorted({index for _, *indices in pairs for index in indices})
    if len(shown) <= _MOST_COLUMNS:
        columns = [names[index] for index in shown]
        rows = [[names[true], *(counts[true][other] for other in shown)] for true in shown]
        return Table(["true \\ predicted", *columns], rows, numeric=columns)
    mistakes = nlargest(_MOST_COLUMNS, (pair for pair in pairs if pair[1] != pair[2]))
    rows = [[names[true], names[other], count] for count, true, other in mistakes]
    return Table(["true", "mistaken for", "times"], rows, numeric=["times"])
