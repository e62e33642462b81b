"""Checks that an algorithm's actors have the library, and collects what their guards recorded."""

import contextlib
import shlex
import socket
import sys
from typing import Any, Callable, Dict, List, Sequence, Union

from safe_rllib.core import carrier, options, releases
from safe_rllib.core.errors import InstallError
from safe_rllib.core.ledger import Report, assign, ledger_of

_SECONDS_FOR_LEARNERS, _SECONDS_FOR_WORKERS = 600, 120


def importer() -> Callable[[str], Any]:
    """A function that imports one of our modules, or raises `ImportError` with how to install them.

    It is local so that cloudpickle sends its code, which then runs where this package is absent.
    """

    def import_ours(module: str) -> Any:
        import importlib

        import ray

        try:
            return importlib.import_module(module)
        except ImportError as error:
            raise ImportError(
                f"The node {socket.gethostname()} ({ray.util.get_node_ip_address()}) cannot import "
                f"safe_rllib ({error}), so its processes would run unguarded. Install it on every node, "
                f"there with `{shlex.quote(sys.executable)} -m pip install <path or git URL of safe_rllib>`, "
                "or ship it with `ray.init(runtime_env={'pip': ['<git URL of safe_rllib>']})`."
            ) from error

    return import_ours


def answer(host: Any, text: str) -> Report:
    """Runs in a worker or Learner actor."""
    ledger = ledger_of(host)
    ledger.options = options.resolve(carrier.decode(text))
    ledger.collect_from(None)
    for policy_id, policy in releases.loaded_policies(host).items():
        assign(policy, ledger, policy_id)
    return ledger.report()


def visit(actors: Sequence[Any], action: Callable[[Any], Any], needs_all: bool = False) -> Dict[Any, Any]:
    """Call `action` in each actor. Unless all are needed, one that is dead or stuck has no answer."""
    if not actors:
        return {}
    import ray

    futures = [actor.apply.remote(action) for actor in actors]
    if needs_all:
        return dict(zip(actors, ray.get(futures, timeout=_SECONDS_FOR_LEARNERS)))
    ready, answers = ray.wait(futures, num_returns=len(futures), timeout=_SECONDS_FOR_WORKERS)[0], {}
    for actor, future in zip(actors, futures):
        if future in ready:
            with contextlib.suppress(ray.exceptions.RayActorError):
                answers[actor] = ray.get(future)
    return answers


class Roll:
    """Calls the roll of one algorithm's actors. An answer that comes late is kept for the next call."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._pending: Dict[Any, Any] = {}

    def call(self, actors: Sequence[Any], timeout: float) -> Dict[Any, Report]:
        """The reports that arrive within `timeout` seconds, by actor. Raises if one lacks the library."""
        if not actors and not self._pending:
            return {}
        import ray

        question = self._question()
        asked = {actor: actor.apply.remote(question) for actor in actors if actor not in self._pending}
        self._pending.update(asked)
        awaited = list(asked.values())  # An actor that kept us waiting last time does not do so again.
        ray.wait(awaited, num_returns=len(awaited), timeout=timeout)
        futures: List[Any] = list(self._pending.values())
        ready = set(ray.wait(futures, num_returns=len(futures), timeout=0)[0])

        reports = {}
        for actor in [actor for actor, future in self._pending.items() if future in ready]:
            try:
                report = ray.get(self._pending.pop(actor))
            except ray.exceptions.RayTaskError:
                raise
            except ray.exceptions.RayError:
                continue  # The actor has died, which RLlib's fault tolerance finds out for itself.
            if isinstance(report, str):
                raise InstallError(report)
            reports[actor] = report
        return reports

    def _question(self) -> Callable[[Any], Union[Report, str]]:
        import_ours, text = importer(), self._text

        def question(host: Any) -> Any:
            try:
                import_ours("safe_rllib.api").receive(text)  # Learners before Ray 2.10 get no config.
            except ImportError as error:
                return str(error)  # RLlib ends a worker whose `apply` raises.
            return import_ours("safe_rllib.core.remote").answer(host, text)

        return question
