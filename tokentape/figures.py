"""How a report's figures are written, in the terminal and in the viewer."""


def shown(name: str, value: float | None) -> str:
    """Write a figure's value for a reader. It is a percentage if the figure's `name` ends in `share`."""
    if value is None:
        return "–"
    if name.endswith("share"):
        return f"{value:.1%}"
    if value == int(value) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}"
