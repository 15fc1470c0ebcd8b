"""Where audit records go."""

import asyncio
import json
import logging
import os
import threading
from os import PathLike

from covo_fsm._support.log import logger as masked_logger
from covo_fsm.policies.audit import AuditRecord


class LoggingSink:
    """Logs each record as one line of JSON, at `level`. The default `logger` is covo_fsm.audit."""

    def __init__(self, logger: logging.Logger | None = None, level: int = logging.INFO) -> None:
        self._logger = logger or masked_logger("covo_fsm.audit")
        self._level = level

    def __call__(self, record: AuditRecord) -> None:
        self._logger.log(self._level, "%s", json.dumps(record))


class JsonlSink:
    """Appends each record to a file for its owner alone, and waits until it is on the disk."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        self._lock = threading.Lock()
        self._checked_ending = False

    async def __call__(self, record: AuditRecord) -> None:
        await asyncio.to_thread(self._append, record)

    def _append(self, record: AuditRecord) -> None:
        line = json.dumps(record).encode() + b"\n"
        # Opened each time, so that the file can be rotated and nothing needs closing.
        with open(self.path, "a+b", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
            with self._lock:
                if not self._checked_ending and file.tell():
                    file.seek(-1, os.SEEK_END)
                    line = line if file.read(1) == b"\n" else b"\n" + line  # a crash cut the last
                self._checked_ending = False  # until this line is whole
                file.write(line)
                file.flush()
                self._checked_ending = True
            os.fsync(file.fileno())
