"""A response timeout for PostgreSQL connections, which libpq lacks."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

_POLL_SECONDS = 0.2


@dataclass(eq=False)
class SocketTimer:
    connection: socket.socket
    deadline: float
    timed_out: bool = False

    def restart(self, timeout: float) -> None:
        self.deadline = time.monotonic() + timeout


class Watchdog:
    """Shuts down sockets that pass their deadline. One thread serves all, and exits when none is left."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock, self._timers, self._is_running = threading.Lock(), set[SocketTimer](), False

    @contextmanager
    def watch_socket(self, descriptor: int, timeout: float) -> Iterator[SocketTimer]:
        # Duplicated because the driver may close its descriptor, and the number may then be reused.
        with socket.socket(fileno=socket.dup(descriptor)) as connection:
            timer = SocketTimer(connection, time.monotonic() + timeout)
            with self._lock:
                self._timers.add(timer)
                if not self._is_running:
                    threading.Thread(
                        target=self._poll_timers, name="perishable-watchdog", daemon=True
                    ).start()
                    self._is_running = True
            try:
                yield timer
            finally:
                with self._lock:
                    self._timers.remove(timer)

    def _poll_timers(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                if not self._timers:
                    self._is_running = False
                    return
                for timer in self._timers:
                    if timer.deadline < time.monotonic():
                        timer.timed_out = True
                        with suppress(OSError):
                            timer.connection.shutdown(socket.SHUT_RDWR)


WATCHDOG = Watchdog()
