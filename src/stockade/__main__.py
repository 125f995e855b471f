"""`python -m stockade`."""

from stockade.cli import main

raise SystemExit(main())
