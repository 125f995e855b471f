"""The command line. It turns text into the arguments of the public functions, and adds no logic of its own."""

import sys
import traceback
import warnings
from collections.abc import Sequence

from cyclopts import CycloptsError

from stockade.cli import backdoors, general, ownership, privacy, robustness, serving, theft  # noqa: F401  (commands)
from stockade.cli.app import app
from stockade.core.errors import InputError, StockadeWarning


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0 done, 1 a gate failed, 2 bad input, 3 an internal error."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", StockadeWarning)  # they are printed with the result
            return app(arguments, exit_on_error=False, print_error=False, result_action="return_value") or 0
    except (InputError, CycloptsError) as error:
        print(f"stockade: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("stockade: interrupted.", file=sys.stderr)
        return 130
    except Exception:
        traceback.print_exc()
        print("stockade: an internal error, or one inside the model. There is no result.", file=sys.stderr)
        return 3
