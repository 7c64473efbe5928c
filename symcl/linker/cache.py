"""The disk cache of compiled programs, plans and verdicts on devices: one SQLite file.

Programs are also indexed by the kernels in them.
Everything in it can be made again. Any fault reads as a miss, and a damaged file is replaced.
"""

import contextlib
import hashlib
import json
import logging
import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from symcl.configuration import config

Result = TypeVar("Result")

_logger = logging.getLogger("symcl.cache")
FILE_NAME = "programs-v1.sqlite"  # a layout that older releases cannot use takes a new name
PLAN_PREFIX = "plan-"  # of the keys of plans, which share the programs' table and its cap
_LOCK_WAIT_SECONDS = 3.0
_LOCKED_PAUSE_SECONDS = 30.0
_KEYS_PER_QUERY = 500  # older versions of SQLite take at most 999 values
_HAS_SCHEMA = "SELECT count(*) FROM sqlite_master WHERE name = 'unindex'"
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS programs (
    key TEXT PRIMARY KEY, device TEXT, model TEXT, size INTEGER, used REAL, digest BLOB, data BLOB
);
CREATE INDEX IF NOT EXISTS programs_by_use ON programs (used, size);
CREATE TABLE IF NOT EXISTS verdicts (key TEXT PRIMARY KEY, problem TEXT, made REAL);
CREATE TABLE IF NOT EXISTS contents (program TEXT PRIMARY KEY, kernels INTEGER, digest BLOB, data BLOB);
CREATE TABLE IF NOT EXISTS kernels (key TEXT, program TEXT, PRIMARY KEY (key, program)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS kernels_by_program ON kernels (program);
CREATE TRIGGER IF NOT EXISTS unindex AFTER DELETE ON programs BEGIN
    DELETE FROM contents WHERE program = old.key;
    DELETE FROM kernels WHERE program = old.key;
END;
PRAGMA user_version = 1;
COMMIT;
"""
# Damage can also surface while sqlite3 decodes a row or an error message, or trusts a length.
_FAULTS = (sqlite3.Error, OSError, UnicodeDecodeError, MemoryError)


@dataclass(frozen=True)
class CacheUsage:
    """The number and size of one device's entries in the cache."""

    identity: str
    model: str
    programs: int
    size: int


class ProgramContents(NamedTuple):
    """A program's source, and the keys of its kernels."""

    source: str
    kernels: list[str]


class Holder(NamedTuple):
    """A stored program that has some kernels which are wanted."""

    key: str
    kernels: int  # how many it has in all
    wanted: set[str]


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _evict(connection: sqlite3.Connection) -> None:
    """Drop the least recently used entries beyond the size cap."""
    if connection.execute("SELECT total(size) FROM programs").fetchone()[0] > config.cache_size:
        running = "SELECT rowid AS id, total(size) OVER (ORDER BY used DESC, rowid DESC) AS kept FROM programs"
        excess = f"SELECT id FROM ({running}) WHERE kept > ?"
        connection.execute(f"DELETE FROM programs WHERE rowid IN ({excess})", (float(config.cache_size),))


def _error_code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF


def _is_damage(error: BaseException, path: Path) -> bool:
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_READONLY:  # a damaged header can claim this
        return os.access(path, os.W_OK)
    codes = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)
    return not isinstance(error, OSError) and _error_code(error) in codes


class DiskCache:
    """The cache in one folder. Each operation has its own connection, so threads and forks share nothing."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = Path(folder) / FILE_NAME
        self.last_fault: str | None = None
        self._paused_until = 0.0
        self._warned = False

    def _transact(self, action: Callable[[sqlite3.Connection], Result]) -> Result:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # private, because it holds machine code
        with contextlib.closing(sqlite3.connect(self.path, timeout=_LOCK_WAIT_SECONDS)) as connection:
            connection.execute("PRAGMA synchronous = OFF")  # a power cut costs only a rebuild
            if connection.execute(_HAS_SCHEMA).fetchone() != (1,):
                connection.executescript(_SCHEMA)
            with connection:
                return action(connection)

    def _attempt(self, action: Callable[[sqlite3.Connection], Result]) -> Result | None:
        if time.monotonic() < self._paused_until:
            return None
        for _ in range(2):
            try:
                result = self._transact(action)
            except _FAULTS as error:
                self.last_fault = str(error)
                _logger.info("The cache %s failed: %s", self.path, error)
                if _error_code(error) == sqlite3.SQLITE_BUSY:  # do not wait again for each program
                    self._paused_until = time.monotonic() + _LOCKED_PAUSE_SECONDS
                if not _is_damage(error, self.path):
                    break
                for suffix in ("", "-journal"):
                    with contextlib.suppress(OSError):
                        os.unlink(f"{self.path}{suffix}")
            else:
                self.last_fault = None
                return result
        return None

    def _change(self, statement: str, *values: object) -> bool:
        return self._attempt(lambda connection: connection.execute(statement, values).rowcount) is not None

    def _rows(self, query: str, *values: object) -> list[tuple[Any, ...]]:
        return self._attempt(lambda connection: connection.execute(query, values).fetchall()) or []

    def load(self, key: str) -> bytes | None:
        """The binary stored under a key, if it is intact: a damaged one can crash the driver."""
        for data, digest, used in self._rows("SELECT data, digest, used FROM programs WHERE key = ?", key):
            if isinstance(data, bytes) and digest == _digest(key, data):
                # Eviction needs only a rough age, and a warm start should not queue for the write lock.
                if not isinstance(used, float) or time.time() - used > 3600:
                    self._change("UPDATE programs SET used = ? WHERE key = ?", time.time(), key)
                return zlib.decompress(data)
        return None

    def store(self, key: str, identity: str, model: str, binary: bytes) -> None:
        """Keep a binary, and drop the least recently used ones beyond the size cap."""
        data = zlib.compress(binary, 1)
        if len(data) > config.cache_size:
            return

        def insert(connection: sqlite3.Connection) -> bool:
            row = (key, identity, model, len(data), time.time(), _digest(key, data), data)
            connection.execute("INSERT OR REPLACE INTO programs VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            _evict(connection)
            return True

        if not self._attempt(insert) and not self._warned:
            self._warned = True
            _logger.warning(
                "symcl cannot write to its cache %s (%s), so later runs will compile again. "
                "The flag base_compiledir moves the cache.",
                self.path,
                self.last_fault,
            )

    def has(self, key: str) -> bool:
        """Whether something is stored under a key. It may be damaged."""
        return bool(self._rows("SELECT 1 FROM programs WHERE key = ?", key))

    def store_contents(self, key: str, contents: ProgramContents) -> None:
        """Index a stored program by its kernels, for as long as it stays."""
        data = zlib.compress(json.dumps(contents).encode(), 1)
        size = len(data) + sum(2 * (len(kernel) + len(key)) for kernel in contents.kernels)

        def insert(connection: sqlite3.Connection) -> None:
            if connection.execute("UPDATE programs SET size = length(data) + ? WHERE key = ?", (size, key)).rowcount:
                row = (key, len(contents.kernels), _digest(key, data), data)
                connection.execute("INSERT OR REPLACE INTO contents VALUES (?, ?, ?, ?)", row)
                connection.executemany(
                    "INSERT OR IGNORE INTO kernels VALUES (?, ?)", [(x, key) for x in contents.kernels]
                )
                _evict(connection)

        self._attempt(insert)

    def holders(self, kernels: Collection[str]) -> list[Holder]:
        """The programs that the index gives for any of these keys of kernels."""
        found: dict[str, Holder] = {}
        keys = list(kernels)
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            part = keys[start : start + _KEYS_PER_QUERY]
            query = "SELECT key, program, contents.kernels FROM kernels JOIN contents USING (program) WHERE key IN "
            for key, program, count in self._rows(f"{query} ({', '.join('?' * len(part))})", *part):
                if isinstance(program, str) and isinstance(count, int):
                    found.setdefault(program, Holder(program, count, set())).wanted.add(key)
        return list(found.values())

    def load_contents(self, key: str) -> ProgramContents | None:
        """What was indexed of a program, if that is intact."""
        for data, digest in self._rows("SELECT data, digest FROM contents WHERE program = ?", key):
            if isinstance(data, bytes) and digest == _digest(key, data):
                return ProgramContents(*json.loads(zlib.decompress(data)))
        return None

    def discard(self, key: str) -> None:
        """Forget one binary."""
        self._change("DELETE FROM programs WHERE key = ?", key)

    def usage(self) -> list[CacheUsage]:
        """What is stored, by device."""
        query = "SELECT device, model, total(key NOT GLOB ?), total(size) FROM programs GROUP BY device ORDER BY model"
        rows = self._rows(query, f"{PLAN_PREFIX}*")
        return [CacheUsage(str(device), str(model), int(count), int(size)) for device, model, count, size in rows]

    def clear(self, identity: str | None = None) -> bool:
        """Forget one device's programs, or everything. Returns whether that worked."""
        if identity is not None:
            return self._change("DELETE FROM programs WHERE device = ?", identity)
        return self._change("DELETE FROM programs") and self._change("DELETE FROM verdicts")

    def load_verdict(self, key: str) -> tuple[str, float] | None:
        """A device's problem (empty if it works), and the age of that verdict in seconds."""
        for problem, made in self._rows("SELECT problem, made FROM verdicts WHERE key = ?", key):
            if isinstance(problem, str) and isinstance(made, float):
                return problem, time.time() - made
        return None

    def store_verdict(self, key: str, problem: str) -> None:
        """Remember the outcome of testing a device."""
        self._change("INSERT OR REPLACE INTO verdicts VALUES (?, ?, ?)", key, problem, time.time())

    def is_writable(self) -> bool:
        """Whether a write succeeds now. If not, `last_fault` says why."""
        return self._change("PRAGMA user_version = 1")


_caches: dict[str, DiskCache] = {}


def disk_cache() -> DiskCache:
    """The cache in the current `config.base_compiledir`."""
    folder = config.base_compiledir
    if folder not in _caches:
        _caches[folder] = DiskCache(folder)
    return _caches[folder]
