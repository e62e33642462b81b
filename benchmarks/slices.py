"""Times several Ray programs against each other, on a machine whose speed drifts.

A shared machine can be half as fast from one second to the next. So the programs get it in turn, for a few
hundredths of a second each, while the others and their workers are suspended. A program's time is the sum of
its slices. That counts a wait for a worker in full, but a sleep goes on while the sleeper is suspended.
"""

import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import time
from multiprocessing.connection import wait
from typing import Callable, Dict, Iterator, List

import psutil

SLICE_SECONDS = 0.03
MOST_SECONDS = 300

# It calls its argument after each piece of work. That returns once the next piece is to begin.
Main = Callable[[Callable[[], None]], None]


class Program:
    """It is forked, so that all programs have the same memory layout and hash seed."""

    def __init__(self, main: Main) -> None:
        self._pipe, own = multiprocessing.Pipe()

        def pause() -> None:
            own.send(None)
            if not own.recv():
                sys.exit()

        self._process = multiprocessing.get_context("fork").Process(target=main, args=[pause])
        self._process.start()
        self._pids: List[int] = []

    def pauses_within(self, seconds: float) -> bool:
        ready = wait([self._pipe, self._process.sentinel], seconds)
        if self._process.sentinel in ready:
            raise RuntimeError("A timed program has ended. Its error is above.")
        if ready:
            self._pipe.recv()
        return bool(ready)

    def begin(self) -> None:
        children = psutil.Process(self._process.pid).children(recursive=True)
        self._pids = [self._process.pid, *(child.pid for child in children if _is_worker(child))]
        self.suspend()
        self._pipe.send(True)

    def suspend(self) -> None:
        for pid in self._pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)

    def resume(self) -> None:
        """Each core drifts by itself, so every program wakes on the same ones."""
        cores = os.sched_getaffinity(0)
        for pid, core in zip(self._pids, itertools.cycle(sorted(cores))):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(pid, {core})
                os.kill(pid, signal.SIGCONT)
                os.sched_setaffinity(pid, cores)

    def end(self) -> None:
        self.resume()
        with contextlib.suppress(BrokenPipeError):
            self._pipe.send(False)
        self._process.join(30)
        self._process.kill()


def _is_worker(process: psutil.Process) -> bool:
    """Ray's daemons are idle, and have so many threads that suspending them would take half a slice."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name().startswith("ray::") and not process.cmdline()[0].endswith(("Agent", "IDLE"))
    return False


@contextlib.contextmanager
def started(mains: Dict[str, Main]) -> Iterator[Dict[str, Program]]:
    """The programs, at their first pause."""
    with contextlib.ExitStack() as stack:
        programs = {name: Program(main) for name, main in mains.items()}
        for program in programs.values():
            stack.callback(program.end)
        if not all(program.pauses_within(MOST_SECONDS) for program in programs.values()):
            raise TimeoutError("A timed program did not start.")
        yield programs


def race(programs: Dict[str, Program]) -> Dict[str, float]:
    """The seconds that each program takes to its next pause. They get their slices in this order."""
    for program in programs.values():
        program.begin()
    seconds, running = dict.fromkeys(programs, 0.0), dict(programs)
    while running:
        for name, program in list(running.items()):
            start = time.perf_counter()
            program.resume()
            if program.pauses_within(SLICE_SECONDS):
                del running[name]
            seconds[name] += time.perf_counter() - start
            program.suspend()
            if seconds[name] > MOST_SECONDS:
                raise TimeoutError(f"The program {name!r} did not pause.")
    return seconds
