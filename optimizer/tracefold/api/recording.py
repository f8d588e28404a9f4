"""Enters the programs of a call in a history."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tracefold.compiler.compiled import Build
from tracefold.events import Note
from tracefold.fingerprint.reasons import sentence
from tracefold.history.database import NewProgram, StoredHistory
from tracefold.report.records import OptimizeReport
from tracefold.storage.annotations import layout_digest


class OtherBytes(Note):
    template = (
        "the history has this program, but the file differs from the earlier ones in its inner names, its declared "
        "shapes, the model's own metadata or how it is stored, so a cache that is keyed on its bytes will miss"
    )


def _file_digests(builds: Sequence[Build]) -> dict[str, str]:
    """Return a digest of each program's first file."""
    programs = {build.compiled.for_backend.digest(): build.compiled.for_backend for build in reversed(builds)}
    return {digest: layout_digest(program.snapshot.file.lazy) for digest, program in programs.items()}


def note_other_bytes(builds: Sequence[Build], history: StoredHistory) -> list[Build]:
    """Return the builds, with a note on those whose known program is written as other bytes than before."""
    changed = set()
    for program, file in _file_digests(builds).items():
        if history.knows(program) and (earlier := history.layouts(program)) and file not in earlier:
            changed.add(program)
    return [
        replace(build, remarks=[*build.remarks, OtherBytes()])
        if build.compiled.for_backend.digest() in changed
        else build
        for build in builds
    ]


def record(history: StoredHistory, builds: Sequence[Build], report: OptimizeReport) -> None:
    """Save what is new. The history must be locked."""
    for program, file in _file_digests(builds).items():
        history.save_layout(program, file)
    history.save(
        NewProgram(build.compiled.for_backend.digest(), build.variant.structure, entry.source, sentence(entry.reasons))
        for build, entry in zip(builds, report.models, strict=True)
        if entry.compiled
    )
