"""Running a Python file that the user named in the call. Nothing else ever makes outside code run."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from stockade.core.errors import InputError, first_line, require


def load_attribute(file: str | Path, name: str) -> Any:
    """Run `file` as a module, able to import its neighbours as a script would, and return its `name`."""
    path = Path(file).expanduser().resolve()
    require(path.is_file(), f"There is no Python file {file}. Check the path.")
    # A name of its own, so that the user's `models.py` or `test.py` shadows nothing.
    module_name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    if spec is None or spec.loader is None:
        raise InputError(f"{file} is not a Python file. Its name must end in .py.")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it stays, for imports made later inside the user's functions
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} failed on import, with {first_line(error)}. It must import on its own.") from error
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module_name]
        raise InputError(f"{file} has no {name!r}. It defines: {', '.join(defined) or 'nothing'}.")
    return getattr(module, name)
