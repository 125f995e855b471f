"""Numbers as people type and read them. Free of torch, so that the command line starts at once."""

from stockade.core.errors import InputError


def parse_number(text: str) -> float:
    """Read `0.3`, `1e-3` or `8/255`."""
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator) if slash else float(numerator)
    except ValueError, ZeroDivisionError:
        raise InputError(f"{text!r} is not a number. Write it like 0.3 or 8/255.") from None


def format_eps(eps: float) -> str:
    """Write whole 8-bit levels as a fraction, unless the decimal is as short."""
    levels = eps * 255
    if round(eps, 3) != eps and abs(levels - round(levels)) < 1e-4 and levels >= 0.5:
        return f"{round(levels)}/255"
    return f"{eps:.4g}"
