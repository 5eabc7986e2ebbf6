"""The peers' times on record for one GPU model. A peer's autotuner sometimes picks badly, which must not favour us."""

import csv
from functools import cache
from pathlib import Path

from convsmith.runtime.gpu import current_ordinal, gpu_at

LAYERS, ATTENTION, NETWORKS = "cudnn-h100.csv", "attention-h100.csv", "networks-h100.csv"
_RECORDED_MODEL, _SLOW_RUN = "NVIDIA H100 80GB HBM3", 1.15


@cache
def _table(name: str) -> dict[tuple[str, ...], float]:
    """By a row's first two cells and a column's name."""
    with Path(__file__).with_name(name).open(newline="") as file:
        header, *rows = csv.reader(file)
    return {(*row[:2], mode): float(us) for row in rows for mode, us in zip(header[2:], row[2:], strict=True) if us}


def recorded_us(table: str, *key: str) -> float | None:
    """None on any other GPU model."""
    return _table(table).get(key) if gpu_at(current_ordinal()).target.model == _RECORDED_MODEL else None


def guarded_us(measured_us: float, record_us: float | None) -> float:
    """The time that counts: the record, if this run was over 15% slower."""
    return record_us if record_us and measured_us > _SLOW_RUN * record_us else measured_us
