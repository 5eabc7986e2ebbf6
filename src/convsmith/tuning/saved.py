"""Tuning results: one JSON record to a file, keyed by the whole problem, the GPU model and any forced choices."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from convsmith.errors import InvalidProblem
from convsmith.kernels.families import FAMILIES_BY_DIRECTION
from convsmith.runtime.store import Store, key_of
from convsmith.runtime.whole_files import write_whole
from convsmith.settings import Options
from convsmith.spec.filter import FilterProblem
from convsmith.spec.problem import ConvProblem
from convsmith.spec.target import Target
from convsmith.tuning.select import Choice

FORMAT = 1
MAX_EXPORT_BYTES = 1 << 30
RESULTS = Store("tuning", ".json")
EFFORTS = ("quick", "full")
_EXPORT_KIND = "convsmith tuning results"


def is_time(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < 1e30


@dataclass(frozen=True)
class Record:
    subject: dict[str, Any]
    family: str
    config: dict[str, Any]
    time_us: float
    effort: str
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
        kinds = {"subject": dict, "family": str, "config": dict, "time_us": int | float, "effort": str, "format": int}
        if not isinstance(fields, dict) or not all(isinstance(fields.get(name), kind) for name, kind in kinds.items()):
            return None
        record = cls(**{name: fields[name] for name in kinds})
        return record if record.format == FORMAT and record.effort in EFFORTS and is_time(record.time_us) else None


def subject_of(problem: ConvProblem, target: Target, options: Options) -> dict[str, Any]:
    """Spelled out field by field, so that keys outlive changes to our classes. A new field appears only when set."""
    axes = (problem.height, problem.width)
    subject = {
        "operation": problem.direction,
        "gpu": target.model,
        "sm_count": target.sm_count,
        "arch": target.arch,
        "tensors": [
            {"shape": t.shape, "strides": t.strides, "dtype": t.dtype.name, "alignment_bytes": t.alignment_bytes}
            for t in problem.tensors
        ],
        "stride": [axis.stride for axis in axes],
        "dilation": [axis.dilation for axis in axes],
        "padding": [(axis.before, axis.after) for axis in axes],
        "padding_mode": problem.padding_mode,
        "groups": problem.groups,
        "flip": problem.flip,
        "epilogue": [(step.name, *step.inputs) for step in problem.epilogue.steps],
        "forced": {"family": options.family, "config": dict(options.config)},
    }
    if problem.phased:
        subject["spread"] = [axis.spread for axis in axes]
    if problem.fixed_weight:
        subject["fixed_weight"] = True
    if problem.precision != "full":
        subject["precision"] = problem.precision
    if problem.padding_value:
        subject["padding_value"] = problem.padding_value
    if isinstance(problem, FilterProblem):
        own = ("borders", "skips_zeros", "first_axis", "truncates_between")
        subject |= {"operation": "filter", "sums": problem.sums.name, **{name: getattr(problem, name) for name in own}}
    return subject


def _key(subject: dict[str, Any]) -> str:
    return key_of(json.dumps(subject, sort_keys=True))


def _read(key: str) -> Record | None:
    try:
        record = Record.parse(json.loads(RESULTS.read(key) or b""))
    except (ValueError, RecursionError):
        return None
    return record if record and record.key == key else None


def look_up(problem: ConvProblem, target: Target, options: Options) -> tuple[Choice, Record] | None:
    """The saved result, unless it is damaged or its config can no longer run the problem."""
    record = _read(_key(subject_of(problem, target, options)))
    choice = record and restored(problem, target, record.family, record.config)
    return (choice, record) if record and choice else None


def restored(problem: ConvProblem, target: Target, name: str, config: dict[str, Any]) -> Choice | None:
    """A stored choice, if it can still run the problem. A field that it lacks gets the family's first proposal."""
    family = FAMILIES_BY_DIRECTION[problem.direction].get(name)
    if family is None or isinstance(configs := family.configs(problem, target, config), str):
        return None
    return Choice(family, configs[0], family.estimate(problem, target, configs[0]))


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
