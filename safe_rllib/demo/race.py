"""Runs the demo's job twice at once, and prints the two side by side."""

import importlib.util
import math
import multiprocessing
import tempfile
import textwrap
from typing import Dict, List, Optional

import click

from safe_rllib.demo import job
from safe_rllib.demo.faults import FAULTS

_COLUMN = 38
_BAR = 20
_WORST_RETURN = -9.0
_SECONDS_PER_ITERATION = 300  # The first includes importing Ray and torch from a cold disk.


class Runner:
    """One of the two jobs."""

    def __init__(self, name: str, fault: str, guarded: bool, iterations: int, parent: str) -> None:
        folder = tempfile.mkdtemp(dir=parent)
        self.name = name
        self.returns: List[float] = []
        self.logs: List[str] = []
        self.crash: Optional[str] = None
        self._counters: Dict[str, float] = {}
        context = multiprocessing.get_context("spawn")
        self._pipe, their_end = context.Pipe(duplex=False)
        self._process = context.Process(target=job.run, args=(their_end, fault, guarded, iterations, folder))
        self._process.start()
        their_end.close()

    def next_cell(self) -> str:
        """Wait for the job's next iteration, and describe it."""
        if self.crash is not None:
            return ""
        event = self._receive()
        while isinstance(event, job.Log):
            self.logs.append(event.message)
            event = self._receive()
        if isinstance(event, job.Crash):
            self.crash = event.message
            return "CRASHED"
        assert isinstance(event, job.Progress)
        self.returns.append(event.mean_return)
        self._counters = event.counters
        if math.isnan(event.mean_return):
            so_far = event.counters.get("open_episode_return_mean")
            return "   nan" + ("" if so_far is None else f"  open episode so far: {so_far:.0f}")
        length = round(_BAR * max(0.0, 1 - event.mean_return / _WORST_RETURN))
        return f"{event.mean_return:6.2f}  {'#' * length}"

    def summary(self) -> str:
        if self.crash is not None:
            cause = textwrap.shorten(self.crash.splitlines()[0], 300)
            return f"{self.name} died in iteration {len(self.returns) + 1}:\n  {cause}"
        returns = [value for value in self.returns if not math.isnan(value)]
        change = f"from {returns[0]:.2f} to {returns[-1]:.2f}" if returns else "nowhere"
        counts = [
            f"{name}: {count}" for name, count in self._counters.items() if count and "mean" not in name
        ]
        text = " ".join([f"{self.name} finished. Its return went {change}.", *counts])
        return "\n".join([text, *(textwrap.indent(log, "  ") for log in self.logs)])

    def stop(self) -> None:
        self._process.join(timeout=10)
        self._process.kill()

    def _receive(self) -> object:
        if not self._pipe.poll(_SECONDS_PER_ITERATION):
            return job.Crash(f"No progress in {_SECONDS_PER_ITERATION} seconds.")
        try:
            return self._pipe.recv()
        except EOFError:
            return job.Crash("Its process ended without a word.")


def race(fault: str, iterations: int) -> None:
    if importlib.util.find_spec("torch") is None:
        raise click.ClickException("The demo trains with torch. Install it with `pip install torch`.")
    click.echo(f"PPO learns to point at a target. {FAULTS[fault].story}")
    click.echo("The mean return is shown; 0 is perfect. Starting both jobs...\n")
    with tempfile.TemporaryDirectory() as folder:
        stock = Runner("Stock RLlib", fault, False, iterations, folder)
        guarded = Runner("With safe_config()", fault, True, iterations, folder)
        try:
            click.echo(f"{'':9}{stock.name:{_COLUMN}}{guarded.name}")
            for iteration in range(1, iterations + 1):
                click.echo(
                    f"{f'{iteration}/{iterations}':9}{stock.next_cell():{_COLUMN}}{guarded.next_cell()}"
                )
                if guarded.crash is not None:
                    break
        finally:
            stock.stop()
            guarded.stop()
    click.echo(f"\n{stock.summary()}\n\n{guarded.summary()}")
    if guarded.crash is not None:
        raise click.ClickException("The guarded job should have finished.")
