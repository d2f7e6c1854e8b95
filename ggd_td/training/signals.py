"""Turns termination signals into a request to stop, so that the run saves first."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
DEBOUNCE_SECONDS = 1.0  # `uv run` forwards a SIGINT that the process group has already received
HAS_TIMERS = hasattr(signal, "setitimer")  # Windows has none

received_signals: list[int] = []


def request_stop(number: int, _: Any) -> None:
    received_signals.append(number)
    if number != signal.SIGINT:
        return
    if HAS_TIMERS:  # not a timestamp: Python may run a handler long after its signal, as during a save
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGALRM, enable_forced_exit)
        signal.setitimer(signal.ITIMER_REAL, DEBOUNCE_SECONDS)
    else:
        enable_forced_exit()


def enable_forced_exit(*_: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends the process at once


def install_handlers() -> None:
    for name in SIGNAL_NAMES:
        number = getattr(signal, name, 0)  # no system has them all
        is_under_nohup = name == "SIGHUP" and number and signal.getsignal(number) == signal.SIG_IGN
        if number and not is_under_nohup:
            signal.signal(number, request_stop)


def has_handlers() -> bool:
    return signal.getsignal(signal.SIGTERM) is request_stop


@contextmanager
def exit_after_signal() -> Iterator[None]:
    """Installs the handlers. If one ran, exits after the block, with status 128 plus the signal's number."""
    install_handlers()
    try:
        yield
    except KeyboardInterrupt:  # which --async-envs may pass on, after the save
        received_signals.append(signal.SIGINT)
    finally:
        if HAS_TIMERS and signal.SIGINT in received_signals:
            signal.setitimer(signal.ITIMER_REAL, 0)
        numbers = received_signals.copy()
        received_signals.clear()
    if numbers:
        raise SystemExit(128 + numbers[0])


@contextmanager
def block_hangup() -> Iterator[None]:
    """Processes started here inherit the mask. multiprocessing's resource tracker would die of a SIGHUP."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
