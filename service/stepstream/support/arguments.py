"""Checks of the numbers that users pass to functions."""

import numbers


def whole(name: str, value: object, low: int, high: int | None = None) -> int:
    """The argument `name` as an int from `low` to `high`. Anything else is a ValueError."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not low <= int(value) <= (2**63 if high is None else high)
    ):
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name}={value!r} must be a whole number {bounds}")
    return int(value)


def fraction(name: str, value: object) -> float:
    """The argument `name` as a float from 0 to 1. Anything else is a ValueError."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name}={value!r} must be a number from 0 to 1")
    return float(value)
