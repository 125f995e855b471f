"""`python -m stockade`."""

from stockade.cli import run

raise SystemExit(run())
