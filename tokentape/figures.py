"""How a report's figures are written, in the terminal and in the viewer."""


def shown(name: str, value: float | None) -> str:
    if value is None:
        return "–"
    if name.endswith("share"):
        return f"{value:.1%}"
    return f"{value:,.0f}" if value == int(value) or abs(value) >= 100 else f"{value:.3g}"
