"""The command line. It turns text into the arguments of the public functions, and adds no logic of its own."""

import errno
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress

from cyclopts import CycloptsError

from stockade.cli import backdoors, general, ownership, privacy, robustness, serving, theft  # noqa: F401  (commands)
from stockade.cli.app import app
from stockade.core.errors import InputError, StockadeWarning
from stockade.core.text import printable

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which then clears up as Ctrl-C does."""


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0 done, 1 a gate failed, 2 bad input or a full disk, 3 an internal error, 128 + a signal."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", StockadeWarning)  # they are printed with the result
            return app(arguments, exit_on_error=False, print_error=False, result_action="return_value") or 0
    except (InputError, CycloptsError) as error:
        return _fail(2, str(error))
    except KeyboardInterrupt as error:
        return _fail(143 if isinstance(error, _Terminated) else 130, "interrupted.")
    except BrokenPipeError:  # as after `| head`
        return 141
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return _fail(2, f"{error.filename or 'The output'} could not be written: {error.strerror}. Make room.")
        traceback.print_exc()
        return _fail(3, "an internal error, or one inside the model. There is no result.")


def run() -> int:
    """`main`, with the settings that only the owner of the process may make."""
    signal.signal(signal.SIGTERM, _terminate)
    # A name that the terminal cannot encode must not turn a finished run into a crash.
    sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    if (status := main()) > 1:
        with suppress(OSError):
            sys.stdout.close()  # or Python would try a failed write again on exit, and change the status
    return status


def _terminate(*_: object) -> None:
    raise _Terminated


def _fail(status: int, message: str) -> int:
    with suppress(OSError):  # the log may be on the full disk too
        print("stockade:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    return status
