"""Handling of SIGINT (Ctrl-C), SIGTERM and SIGHUP."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

GRACE_PERIOD_S = 0.5
_SIGNALS = signal.SIGINT, signal.SIGTERM


class Interrupted(KeyboardInterrupt):
    """Raised in the main thread when a termination signal arrives."""

    def __init__(self, signal_number: int) -> None:
        self.exit_status = 128 + signal_number  # the shell's convention


class InterruptHandler:
    """Raises `Interrupted` on a signal, except within `defer_signals` or `block_signals`."""

    def __init__(self) -> None:
        self.stop = threading.Event()  # set by a signal
        self.received: Interrupted | None = None
        self._is_deferring = False
        self._is_blocking = False

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        """Handle signals within this context. An ignored SIGHUP, as under nohup, stays ignored."""
        self.stop.clear()
        self.received, self._is_blocking = None, False
        is_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        signal_numbers = _SIGNALS if is_nohup else (*_SIGNALS, signal.SIGHUP)
        previous_handlers = {
            signal_number: signal.signal(signal_number, self._handle_signal)
            for signal_number in signal_numbers
        }
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    @contextmanager
    def defer_signals(self) -> Iterator[threading.Event]:
        """Defer the first signal, so a loop can poll the yielded event and exit between frames.

        If the context is still active after `GRACE_PERIOD_S` (blocked on a full pipe, for example),
        the signal is sent again and raises `Interrupted`.
        """
        self._is_deferring = True
        try:
            yield self.stop
        finally:
            self._is_deferring = False

    @contextmanager
    def block_signals(self) -> Iterator[None]:
        """Record signals without raising, so that only SIGKILL can leave a file partly written."""
        self._is_blocking = True
        try:
            yield
        finally:
            self._is_blocking = False

    @contextmanager
    def catch_hangups(self) -> Iterator[threading.Event]:
        """Within this context, SIGHUP only sets the yielded event, even under nohup."""
        hangup = threading.Event()
        if threading.current_thread() is not threading.main_thread():
            yield hangup
            return
        previous_handler = signal.signal(signal.SIGHUP, lambda *_: hangup.set())
        try:
            yield hangup
        finally:
            signal.signal(signal.SIGHUP, previous_handler)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        is_first = self.received is None
        self.received = self.received or Interrupted(signal_number)
        self.stop.set()
        if is_first and self._is_deferring:
            timer = threading.Timer(GRACE_PERIOD_S, self._resend_signal, [signal_number])
            timer.daemon = True
            timer.start()
        elif not self._is_blocking:
            raise self.received

    def _resend_signal(self, signal_number: int) -> None:
        if self._is_deferring:
            signal.pthread_kill(threading.main_thread().ident or 0, signal_number)


INTERRUPTS = InterruptHandler()  # a singleton, because signal handlers are process-wide
