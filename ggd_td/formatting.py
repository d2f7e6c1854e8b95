"""How returns are printed."""


def format_return(value: float) -> str:
    """Four significant digits. From 1,000 on, every integer digit, in place of an exponent."""
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.4g}"
