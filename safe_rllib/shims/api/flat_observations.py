"""Flattens the observations for which the new stack's default networks have no encoder.

Symptom: "No default encoder config for obs space=Dict(...)", or Discrete, or a 2-D Box.
Cause: the old stack flattened these by itself. The new one needs a `FlattenObservations` connector.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/core/models/catalog.py

The connector is written into the algorithm's config, so that its checkpoints load without this library.
"""

import inspect
from typing import Any, Callable, List, Optional

from safe_rllib.core import releases
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target
from safe_rllib.envs import spaces

_FACTORY = "_env_to_module_connector"
_FLATTENED = ("Dict", "Tuple", "Discrete", "MultiDiscrete", "MultiBinary")
# The connectors that must come before and after, where `FlattenObservations` does not work on the episodes.
_NEIGHBOURS = {
    (2, 11): (("AddObservationsFromEpisodesToBatch",), ("WriteObservationsToEpisodes",)),
    (2, 31): ((), ()),
}


def _has_no_encoder(space: Any) -> bool:
    kind = spaces.kind_of(space)
    return kind in _FLATTENED or (kind == "Box" and len(space.shape) not in (1, 3))


def _has_default_networks(config: Any) -> bool:
    spec = config._rl_module_spec
    by_module = getattr(spec, "rl_module_specs", None) or getattr(spec, "module_specs", None) or spec
    chosen = by_module.values() if isinstance(by_module, dict) else [by_module]
    is_custom = any(
        getattr(own, name, None)
        for own in chosen
        for name in ("module_class", "catalog_class", "observation_space")
    )
    is_rllibs = type(config).get_default_rl_module_spec.__module__.startswith("ray.rllib.algorithms")
    return is_rllibs and not is_custom and config["input"] == "sampler" and "model_size" not in config


def _with_flattening(own: Optional[Callable[..., Any]], agents: Optional[List[Any]]) -> Callable[..., Any]:
    """Pickled by value, so it must refer to nothing in this library."""
    before, after = releases.current(_NEIGHBOURS)

    def connectors(env: Any = None, *more: Any) -> List[Any]:
        from ray.rllib.connectors import env_to_module

        takes_more = own is not None and len(inspect.signature(own).parameters) > 1
        made = [] if own is None else own(env, *(more if takes_more else ()))
        return [
            *(made if isinstance(made, (list, tuple)) else [made]),
            *(getattr(env_to_module, name)() for name in before),
            env_to_module.FlattenObservations(multi_agent=bool(agents), agent_ids=agents),
            *(getattr(env_to_module, name)() for name in after),
        ]

    return connectors


def _build_pipeline(wrapped: Original, config: Any, args: Args, kwargs: Kwargs) -> Any:
    pipeline = wrapped(*args, **kwargs)
    space, agents = releases.spaces_by_agent(pipeline)[0], None
    if releases.is_multi_agent(config) and spaces.kind_of(space) == "Dict":
        agents = [agent for agent, own in space.spaces.items() if _has_no_encoder(own)]
    if not (_has_no_encoder(space) if agents is None else agents) or not _has_default_networks(config):
        return pipeline
    vars(config)[_FACTORY] = _with_flattening(vars(config)[_FACTORY], agents)
    return wrapped(*args, **kwargs)


def _build_algorithm(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> None:
    """A worker has only a copy of the config."""
    wrapped(*args, **kwargs)
    for worker in releases.local_workers(algorithm)[:1]:
        factory = vars(worker.config).get(_FACTORY)
        if getattr(factory, "__module__", None) == __name__:
            vars(algorithm.config)[_FACTORY] = factory


SHIM = Shim(
    name="flat_observations",
    summary="Flattens Dict, Discrete and 2-D observations for the new stack's default networks.",
    targets=(
        Target(
            "ray.rllib.algorithms.algorithm_config:AlgorithmConfig.build_env_to_module_connector",
            _build_pipeline,
            since=(2, 11),
        ),
        Target("ray.rllib.algorithms.algorithm:Algorithm.__init__", _build_algorithm, since=(2, 11)),
    ),
)
