"""How a report's figures are written, in the terminal and in the viewer."""

from collections.abc import Callable, Iterable

HEADLINES = ("reward_mean", "groups", "no_spread_share", "aborted_share", "truncated_share", "turns_per_session")
"""The figures that come first where the parts of a run are set side by side."""

_DIGITS_OF_A_DOUBLE = 17
_DECIMALS = 3
_MOST_DIGITS = 12


def shown(name: str, value: float | None) -> str:
    """Write a figure's value for a reader. It is a percentage if the figure's `name` ends in `share`."""
    if value is None:
        return "–"
    if name.endswith("share"):
        return f"{value:.1%}"
    if "reward" in name:
        return _written(value, 3)
    if value == int(value) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def telling_apart(values: Iterable[float | None], least: int = 4) -> Callable[[float | None], str]:
    """Give a way to write numbers that has enough digits, and `least` or more, for all unequal `values` to differ.

    Each has three decimals at least, unless those are zeros. Values that differ only by rounding,
    as 0.1 + 0.2 and 0.3 do, count as equal.
    """
    distinct = {float(f"{value:.{_MOST_DIGITS}g}") for value in values if value is not None}
    digits = least
    while digits < _MOST_DIGITS and len({_written(value, digits) for value in distinct}) < len(distinct):
        digits += 1
    return lambda value: _written(value, digits)


def _written(value: float | None, digits: int) -> str:
    if value is None:
        return "–"
    whole_digits = len(str(int(abs(value))).lstrip("0"))
    if whole_digits < _DIGITS_OF_A_DOUBLE:
        digits = max(digits, whole_digits + _DECIMALS)
    return f"{value or 0:,.{digits}g}"
