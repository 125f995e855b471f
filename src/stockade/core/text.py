"""Showing text that came from a user's files."""

import re

# Control characters, line separators, overrides of the writing direction, and bytes of a file name that are no UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line that a terminal shows and does not obey."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
