"""The SQLite file of a checkpoint.

It uses a rollback journal, so every committed result is in the one file, which can be copied
after a kill and can lie on a network file system.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from bmxjax._runtime.checkpoints.digests import Fingerprint

Path = str | os.PathLike[str]

_APPLICATION_ID = int.from_bytes(b"bmxj")
_TABLES = (
    "runs (version TEXT, part TEXT, digest BLOB, floats BLOB, PRIMARY KEY (version, part))",
    "results (key BLOB PRIMARY KEY, arrays BLOB)",
)
_LOCK_TIMEOUT_SECONDS = 60.0
# Results wait in memory until this many times the last commit's duration has passed.
_COMMIT_INTERVAL_FACTOR, _MAX_COMMIT_INTERVAL_SECONDS = 10, 2.0
_REMEDIES = {
    sqlite3.SQLITE_FULL: "Free some space and repeat the call, which resumes from what it holds.",
    sqlite3.SQLITE_IOERR: "Check the disk and its quota, then repeat the call, which resumes.",
    sqlite3.SQLITE_BUSY: "Stop the process that has locked it, or give another path.",
    sqlite3.SQLITE_CORRUPT: "It is damaged. Delete it to start again, or give another path.",
}
_DEFAULT_REMEDY = "Give the path of a checkpoint or of a new file, in a writable directory."


class Database:
    """Results by key, for many threads. Once it is closed, nothing is found or stored."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = os.fspath(path), threading.Lock()
        self._pending: dict[bytes, bytes] = {}
        self._next_commit_time, self._is_open = 0.0, True
        with self._explain_errors():
            self._connection = sqlite3.connect(
                os.path.expanduser(path),
                timeout=_LOCK_TIMEOUT_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )

    def register_run(self, version: str, identity: Mapping[str, Fingerprint]) -> None:
        """Record the run's identity, or raise if the file holds that of another run."""
        with self._explain_errors():
            # Another process may be creating the same file, so this is one transaction.
            with self._transaction() as execute:
                if execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                    if execute("SELECT * FROM sqlite_master").fetchone():
                        raise sqlite3.DatabaseError("it is another program's database")
                    execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                for table in _TABLES:
                    execute(f"CREATE TABLE IF NOT EXISTS {table}")
                query = "SELECT part, digest, floats FROM runs WHERE version = ?"
                stored = {part: rest for part, *rest in execute(query, (version,))}
                self._require_same_run(stored, identity)
                for part, (digest, values, _) in identity.items():
                    row = version, part, digest, values.astype("<f8").tobytes()
                    execute("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?)", row)
            self._connection.execute("PRAGMA journal_mode = DELETE")

    def load(self, key: bytes) -> bytes | None:
        with self._lock, self._explain_errors():
            if not self._is_open or key in self._pending:
                return self._pending.get(key)
            query = "SELECT arrays FROM results WHERE key = ?"
            row = self._connection.execute(query, (key,)).fetchone()
            return row and row[0]

    def store(self, key: bytes, content: bytes) -> None:
        with self._lock:
            if self._is_open:
                self._pending[key] = content
                if time.monotonic() >= self._next_commit_time:
                    self._commit_pending()

    def close(self) -> None:
        with self._lock:
            self._is_open = False
            try:
                self._commit_pending()
            finally:
                self._connection.close()

    def _commit_pending(self) -> None:
        rows, self._pending, start = self._pending.items(), {}, time.monotonic()
        if rows:
            with self._explain_errors(), self._transaction():
                self._connection.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", rows)
        interval = _COMMIT_INTERVAL_FACTOR * (time.monotonic() - start)
        self._next_commit_time = start + min(interval, _MAX_COMMIT_INTERVAL_SECONDS)

    def _require_same_run(
        self, stored: Mapping[str, list[bytes]], identity: Mapping[str, Fingerprint]
    ) -> None:
        def matches(part: str) -> bool:
            digest, floats = stored.get(part, (b"", b""))
            return identity[part].matches(digest, np.frombuffer(floats, "<f8", len(floats) // 8))

        if stored and (different := [part for part in identity if not matches(part)]):
            raise ValueError(
                f"The checkpoint {self._path!r} belongs to a run that differs in its "
                f"{' and '.join(different)}. Give another path, or delete that file."
            )

    @contextmanager
    def _transaction(self) -> Iterator[Callable[..., sqlite3.Cursor]]:
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection.execute

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            remedy = _REMEDIES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, _DEFAULT_REMEDY)
            raise ValueError(
                f"{self._path!r} cannot serve as a checkpoint: {error}. {remedy}"
            ) from error
