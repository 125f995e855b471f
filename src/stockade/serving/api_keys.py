"""The file of API keys, and telling which client sent a request. No message here quotes a line of it."""

import hashlib
import hmac
import re
from dataclasses import dataclass, field
from pathlib import Path

from stockade.core.errors import InputError, require
from stockade.files.class_names import composed, read_text

_KEY = r"[A-Za-z0-9._~+/-]+=*"  # what a bearer token may be, by RFC 6750
# Only a name that a mark sets off may hold spaces, or a line of prose would make its last word a key.
_LINE = re.compile(
    rf"""(?:["']?(?P<name>[^:=,;\t"]+?)["']?\s*[:=,;\t]\s*|(?P<word>[^\s:=,;"]+)\s+)?["']?(?P<key>{_KEY})["']?"""
)
_MAKE = 'Make one with: python -c "import secrets; print(secrets.token_hex(16))"'


@dataclass(frozen=True)
class ApiKeys:
    clients: dict[bytes, str] = field(repr=False)  # by the key's SHA-256

    @classmethod
    def read(cls, path: str | Path, shortest: int) -> ApiKeys:
        """Each line is a key, or a name and then a key. Keys with one name are one client."""
        path, clients = Path(path).expanduser(), dict[bytes, str]()
        for number, line in enumerate(read_text(path).split("\n"), 1):
            if not (line := re.sub(r"^\s*#.*|\s#(?![0-9]).*", "", line).strip().strip(",;").strip()):
                continue
            where = f"{path}, line {number}"
            if len(line) > 1000 or not (match := _LINE.fullmatch(line)):
                raise InputError(
                    f"{where}: write KEY or NAME: KEY, and begin comments with #. "
                    "A key has letters, digits and . _ ~ + / - only."
                )
            key, name = match["key"], composed(" ".join((match["name"] or match["word"] or "").split()))
            require(
                not (len(name) >= 16 and re.fullmatch(_KEY, name) and re.search("[0-9]", name)),
                f"{where}: the name looks like a key, and names are logged. Write NAME: KEY, with a shorter name.",
            )
            require(name.isprintable() and len(name) <= 100, f"{where}: give a name of up to 100 plain characters.")
            require(len(key) >= shortest, f"{where}: a key needs {shortest} or more characters. {_MAKE}")
            digest = hashlib.sha256(key.encode()).digest()
            require(digest not in clients, f"{where}: this key is on an earlier line too. Give each client its own.")
            clients[digest] = name or f"key-{digest.hex()[:8]}"  # unlike a line number, it survives edits
        require(clients, f"{path} holds no keys. {_MAKE}")
        return cls(clients)

    def client(self, key: str) -> str | None:
        """All digests are compared, each in constant time."""
        digest = hashlib.sha256(key.encode()).digest()
        matches = [name for known, name in self.clients.items() if hmac.compare_digest(known, digest)]
        return matches[0] if matches else None
