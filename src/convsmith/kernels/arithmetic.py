"""Rounding, and a soft maximum."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def soft_max(sharpness: float, *times: float) -> float:
    """The time of activities that overlap, but not perfectly: a norm, which nears the maximum as it sharpens."""
    total = 0.0
    for time in times:
        total += time**sharpness
    return float(total ** (1 / sharpness))
