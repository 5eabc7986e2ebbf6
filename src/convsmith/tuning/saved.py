"""Tuning results: one JSON record to a file, keyed by the whole problem, the GPU model and any forced choices."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from convsmith.errors import InvalidProblem
from convsmith.kernels.registry import FAMILIES_BY_KIND
from convsmith.runtime.records import decoded
from convsmith.runtime.store import Store, key_of
from convsmith.runtime.whole_files import write_whole
from convsmith.settings import Options
from convsmith.spec.problem import Problem
from convsmith.spec.substitution import at_typical_sizes
from convsmith.spec.target import Target
from convsmith.tuning.select import Choice, options_for

FORMAT = 1
MAX_EXPORT_BYTES = 1 << 30
RESULTS = Store("tuning", ".json")
Effort = Literal["quick", "full"]
EFFORTS: tuple[Effort, ...] = ("quick", "full")
_EXPORT_KIND = "convsmith tuning results"


def is_time(value: float) -> bool:
    return 0 < value < 1e30


@dataclass(frozen=True)
class Record:
    subject: dict[str, Any]
    family: str
    config: dict[str, Any]
    time_us: float
    effort: Effort
    format: int = FORMAT

    @property
    def key(self) -> str:
        return _key(self.subject)

    def beats(self, other: "Record") -> bool:
        return (EFFORTS.index(self.effort), -self.time_us) > (EFFORTS.index(other.effort), -other.time_us)

    def encoded(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def parse(cls, fields: Any) -> "Record | None":
        """None unless the fields are a well-formed record of this format."""
        try:
            record = decoded(cls, fields)
        except (TypeError, ValueError):
            return None
        return record if fields.get("format") == FORMAT and is_time(record.time_us) else None


def subject_of(problem: Problem, target: Target, options: Options) -> dict[str, Any]:
    """What a result is saved under. It is spelled out, so that its digest outlives changes to our classes."""
    options = options_for(problem, options)
    return {
        "operation": problem.kind,
        "gpu": target.model,
        "sm_count": target.sm_count,
        "arch": target.arch,
        "tensors": [
            {"shape": t.shape, "strides": t.strides, "dtype": t.dtype.name, "alignment_bytes": t.alignment_bytes}
            for t in problem.tensors
        ],
        **problem.subject(),
        "forced": {"family": options.family, "config": dict(options.config)},
    }


def _key(subject: dict[str, Any]) -> str:
    return key_of(json.dumps(subject, sort_keys=True))


def _read(key: str) -> Record | None:
    try:
        record = Record.parse(json.loads(RESULTS.read(key) or b""))
    except (ValueError, RecursionError):
        return None
    return record if record and record.key == key else None


def record_of(subject: dict[str, Any]) -> Record | None:
    return _read(_key(subject))


def look_up(problem: Problem, target: Target, options: Options) -> tuple[Choice, Record] | None:
    """The saved result, unless it is damaged or its config can no longer run the problem."""
    record = record_of(subject_of(problem, target, options))
    choice = record and restored(problem, target, record.family, record.config)
    return (choice, record) if record and choice else None


def restored(problem: Problem, target: Target, name: str, config: dict[str, Any]) -> Choice | None:
    """A stored choice, if it can still run the problem. A field that it lacks gets the family's first proposal."""
    family = FAMILIES_BY_KIND[problem.kind].get(name)
    if family is None or isinstance(configs := family.configs(problem, target, config), str):
        return None
    return Choice(family, configs[0], family.estimate(at_typical_sizes(problem), target, configs[0]))


def save(record: Record) -> None:
    """A quick result does not replace a full one."""
    with RESULTS.locked():
        known = _read(record.key)
        if known is None or EFFORTS.index(record.effort) >= EFFORTS.index(known.effort):
            RESULTS.offer(record.key, record.encoded())


def records() -> list[Record]:
    return [record for path in RESULTS.files() if (record := _read(path.stem))]


def export_to(path: Path) -> int:
    results = [asdict(record) for record in records()]
    write_whole(path, json.dumps({"kind": _EXPORT_KIND, "format": FORMAT, "results": results}, indent=1).encode())
    return len(results)


def _exported(path: Path) -> list[Record]:
    advice = "it must be a file written by `convsmith cache export`"
    if path.stat().st_size > MAX_EXPORT_BYTES:
        raise InvalidProblem(f"{path} has {path.stat().st_size} bytes, and the limit is {MAX_EXPORT_BYTES}; {advice}")
    try:
        export = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidProblem(f"{path} is not JSON ({error}); {advice}") from None
    if (
        not isinstance(export, dict)
        or export.get("kind") != _EXPORT_KIND
        or not isinstance(export.get("results"), list)
    ):
        raise InvalidProblem(f"{path} holds no tuning results; {advice}")
    if export.get("format") != FORMAT:
        raise InvalidProblem(f"{path} has format {export.get('format')!r}, and this release reads {FORMAT}; upgrade it")
    parsed = [Record.parse(fields) for fields in export["results"]]
    if None in parsed:
        raise InvalidProblem(f"result {parsed.index(None) + 1} of {path} is damaged; nothing was imported")
    return list(filter(None, parsed))


def import_from(*paths: Path) -> tuple[int, int]:
    """Merge exports, keeping the best result for each key. Returns how many were taken, and of how many."""
    offered, taken = [record for path in paths for record in _exported(path)], set()
    for record in offered:
        with RESULTS.locked():
            if (known := _read(record.key)) is None or record.beats(known):
                RESULTS.write(record.key, record.encoded())
                taken.add(record.key)
    return len(taken), len(offered)
