"""The stateful guards of a running server, and the folder that their alarms and evidence go to."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO
lazy import fcntl

from torch import Tensor

from stockade.core.errors import InputError, require
from stockade.core.guarded import Guard
from stockade.extraction.watching import Alarm, Watcher
from stockade.files.evidence import EVIDENCE_FILE, EvidenceLog

ALARMS_FILE = "alarms.jsonl"
log = logging.getLogger("stockade.serve")


class Watch:
    """Shows each request to the guards that watch, and records what they find."""

    def __init__(self, watchers: Sequence[tuple[str, Watcher]], alarms: BinaryIO, evidence: EvidenceLog) -> None:
        self.watchers, self.alarms, self.evidence, self.full = watchers, alarms, evidence, set[str]()

    def see(self, client: str, pixels: Tensor, labels: Tensor) -> None:
        for name, watcher in self.watchers:
            for found in watcher.see(client, pixels, labels):
                if isinstance(found, Alarm):
                    self._raise(name, found)
                elif not self.evidence.add(client, *found) and client not in self.full:
                    self.full.add(client)
                    message = "This client's evidence is full. Its answers are still marked, but no more are kept."
                    self._raise(name, Alarm((client,), message, {"kept": found.most}))

    def _raise(self, guard: str, alarm: Alarm) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        line = json.dumps({"time": now, "guard": guard, "clients": alarm.clients, "message": alarm.message} | alarm[2])
        log.warning("Alarm: %s", line)
        try:
            file = self.alarms.fileno()
            end = os.fstat(file).st_size
            torn = end > 0 and os.pread(file, 1, end - 1) != b"\n"  # by a crash or a full disk
            text = b"\n" * torn + line.encode() + b"\n"
            while text:
                text = text[os.write(file, text) :]
        except OSError as error:
            log.error("That alarm could not be written to %s: %s.", ALARMS_FILE, error.strerror)


def check_watchers(guards: Sequence[Guard], state: str | Path | None) -> None:
    names = [guard.record["id"] for guard in guards]
    watching = [name for name, guard in zip(names, guards, strict=True) if guard.has("watch")]
    require(
        state is not None or not watching,
        f"Give --state, a folder for the alarms and evidence of {', '.join(watching)}. Keep it across restarts.",
    )


@contextmanager
def watching(guards: Sequence[Guard], classes: int, folder: Path, model: str) -> Iterator[Watch]:
    """`model` is its digest, which ties the evidence to one key."""
    with ExitStack() as files:

        def private(name: str, flags: int = 0) -> BinaryIO:
            number = os.open(folder / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | flags, 0o600)
            file = files.enter_context(os.fdopen(number, "rb"))
            os.fchmod(number, 0o600)
            return file

        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            file = private(EVIDENCE_FILE)
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which ends with the process, however that ends
            evidence, alarms = EvidenceLog(file, folder / EVIDENCE_FILE, model), private(ALARMS_FILE, os.O_APPEND)
            for parent in (folder, folder.absolute().parent):  # or a power cut could take the new file's name
                number = os.open(parent, os.O_RDONLY)
                files.callback(os.close, number)
                os.fsync(number)
        except BlockingIOError:
            raise InputError(f"Another server is using {folder}. Stop it, or give another --state.") from None
        except OSError as error:
            raise InputError(f"{folder} cannot hold the state: {error.strerror}. Give another --state.") from error
        chosen = [guard for guard in guards if guard.has("watch")]
        yield Watch([(one.record["id"], one.method.watch(one.state, classes)) for one in chosen], alarms, evidence)
