"""Which Ray is installed, and where each release keeps an algorithm's parts."""

import functools
import importlib
from typing import Any, Dict, List, Mapping, Tuple

Release = Tuple[int, int]

OLDEST: Release = (2, 0)
NEWEST_TESTED: Release = (2, 61)

TUNE_TOTALS = ("_iteration", "_time_total", "_timesteps_total", "_episodes_total")
TUNE_COUNTERS = (*TUNE_TOTALS, "_iterations_since_restore", "_time_since_restore", "_timesteps_since_restore")

# Names and look-ups, each by the first release that has it.
_WORKER_GROUPS = {
    (2, 0): ("workers", "evaluation_workers"),
    (2, 34): ("env_runner_group", "eval_env_runner_group"),
}
_LOCAL_WORKER = {(2, 0): "_local_worker", (2, 34): "_local_env_runner"}
_REMOTE_WORKERS = {
    (2, 0): lambda group: group._remote_workers,
    (2, 2): lambda group: group._WorkerSet__worker_manager.actors().values(),
    (2, 21): lambda group: group._worker_manager.actors().values(),
}
_RESTORE_WORKERS = {
    (2, 2): lambda algorithm, group: algorithm.restore_workers(group),
    (2, 42): lambda algorithm, group: algorithm.restore_env_runners(group),
    (2, 47): lambda algorithm, group: _restore_and_tell_callbacks(algorithm, group),
}
_THREADS_LEARNER = {
    (2, 31): lambda thread: thread._update_method.__self__,
    (2, 43): lambda thread: thread.learner,
}
_WEIGHT_SOURCE = {(2, 4): "from_worker_or_trainer", (2, 6): "from_worker_or_learner_group"}
_SAMPLER_WEIGHTS: Dict[Release, Dict[str, bool]] = {(2, 0): {}, (2, 20): {"inference_only": True}}
_USES_RUNNERS = {
    (2, 0): lambda config: False,
    (2, 10): lambda config: config.uses_new_env_runners,
    (2, 21): lambda config: config.enable_env_runner_and_connector_v2,
}
_SETTINGS = {
    "ignored_horizon": {(2, 0): "", (2, 3): "horizon"},
    "minibatch_size": {(2, 0): "sgd_minibatch_size", (2, 38): "minibatch_size"},
    "restore_timeout": {(2, 2): "worker_restore_timeout_s", (2, 20): "env_runner_restore_timeout_s"},
}
_IS_MULTI_AGENT = {
    (2, 2): lambda config: config.is_multi_agent(),
    (2, 41): lambda config: config.is_multi_agent,
}
_LAST_OBSERVATION = {
    (2, 9): lambda episode: episode.get_observations(-1),
    (2, 41): lambda episode: episode._last_added_observation,  # As it was before any connector.
}
# The versions of PettingZoo that RLlib's own wrappers are written for: the first, and the first beyond.
_PETTINGZOO = {(2, 0): ((0, 0), (1, 22)), (2, 3): ((1, 22), (1, 23)), (2, 7): ((1, 23), (99, 0))}
_EPISODE_RESULTS = {(2, 0): "sampler_results", (2, 20): "env_runner_results", (2, 23): "env_runners"}


@functools.lru_cache(maxsize=None)
def installed() -> Release:
    import ray

    major, minor = ray.__version__.split(".")[:2]
    return int(major), int(minor)


def spell(release: Release) -> str:
    return "{}.{}".format(*release)


def current(by_release: Mapping[Release, Any]) -> Any:
    return by_release[_latest(tuple(by_release))]


@functools.lru_cache(maxsize=None)
def _latest(releases: Tuple[Release, ...]) -> Release:
    return max(release for release in releases if release <= installed())


def config_of(owner: Any) -> Any:
    """The config of a policy, worker or Learner, if it has one. Early workers call it `policy_config`."""
    if hasattr(type(owner), "python_environment"):  # It is a config.
        return owner
    return getattr(owner, "config", None) or getattr(owner, "policy_config", None)


def worker_groups(algorithm: Any) -> List[Any]:
    """The sampling and evaluation groups. Some algorithms have none, and ES has a plain list."""
    groups = (vars(algorithm).get(name) for name in current(_WORKER_GROUPS))
    return [group for group in groups if current(_LOCAL_WORKER) in getattr(group, "__dict__", ())]


def local_workers(algorithm: Any) -> List[Any]:
    workers = (getattr(group, current(_LOCAL_WORKER)) for group in worker_groups(algorithm))
    return [worker for worker in workers if worker is not None]


def remote_workers(algorithm: Any) -> List[Any]:
    return [actor for group in worker_groups(algorithm) for actor in actors_of(group)]


def actors_of(group: Any) -> List[Any]:
    return list(current(_REMOTE_WORKERS)(group))


def restore_workers(algorithm: Any, group: Any) -> None:
    """Have the algorithm take restarted workers back into service, with its weights."""
    current(_RESTORE_WORKERS)(algorithm, group)


def _restore_and_tell_callbacks(algorithm: Any, group: Any) -> None:
    restored = algorithm.restore_env_runners(group)
    if restored:
        algorithm._make_on_env_runners_recreated_callbacks(
            config=algorithm.config, env_runner_group=group, restored_env_runner_indices=restored
        )


def sync_weights(algorithm: Any) -> None:
    """Send the weights that are being trained to the sampling workers."""
    learners = vars(algorithm).get("learner_group")
    source = {} if learners is None else {current(_WEIGHT_SOURCE): learners}
    worker_groups(algorithm)[0].sync_weights(
        **source, **current(_SAMPLER_WEIGHTS) if uses_runners(algorithm) else {}
    )


def uses_runners(algorithm: Any) -> bool:
    """Whether it samples with the new stack's EnvRunners. Early Learners are fed by old workers."""
    return bool(current(_USES_RUNNERS)(algorithm.config))


def setting(config: Any, name: str) -> Any:
    """A setting that Ray has renamed, or `None` where this release or algorithm lacks it."""
    return config.get(current(_SETTINGS[name]), None)


def uses_gymnasium() -> bool:
    """Whether envs have gymnasium's API, in which `reset` also returns infos, and not gym's."""
    return installed() >= (2, 3)


def env_library() -> Any:
    return importlib.import_module("gymnasium" if uses_gymnasium() else "gym")


def reads_spaces_by_agent() -> bool:
    """Whether a `MultiAgentEnv` has `possible_agents`, `observation_spaces` and `action_spaces`."""
    return installed() >= (2, 38)


def suits_pettingzoo(pettingzoo: Any) -> bool:
    first, beyond = current(_PETTINGZOO)
    return bool(first <= tuple(map(int, pettingzoo.__version__.split(".")[:2])) < beyond)


def is_multi_agent(config: Any) -> bool:
    return bool(current(_IS_MULTI_AGENT)(config))


def spaces_by_agent(pipeline: Any) -> Tuple[Any, Any]:
    """The observation and action spaces of an env-to-module pipeline, before it maps agents to modules."""
    for connector in pipeline.connectors:
        if type(connector).__name__ == "AgentToModuleMapping":
            return connector.input_observation_space, connector.input_action_space
    return pipeline.observation_space, pipeline.action_space


def last_observation(episode: Any) -> Any:
    return current(_LAST_OBSERVATION)(episode)


def episode_results_key() -> str:
    """Where RLlib itself puts the statistics of episodes in a result."""
    return str(current(_EPISODE_RESULTS))


def logs_episodes_by_window(algorithm: Any) -> bool:
    """Whether its episode statistics come from a `MetricsLogger`, which has none until an episode ends."""
    return installed() >= (2, 20) and uses_runners(algorithm) and algorithm.config["input"] == "sampler"


def is_algorithm(trainable: Any) -> bool:
    from ray.rllib.algorithms.algorithm import Algorithm

    return isinstance(trainable, Algorithm)


def has_checkpointable_runners(algorithm: Any) -> bool:
    """Whether it samples with EnvRunners, and those have their present `get_state` and `set_state`."""
    return installed() >= (2, 33) and uses_runners(algorithm)


def mark_steps_as_reported(runner: Any) -> None:
    """Some releases add up how a runner's lifetime count has changed since its last report."""
    count = runner.metrics.stats.get("num_env_steps_sampled_lifetime")
    if count is not None and (2, 40) <= installed() < (2, 47):
        count.reduce()


def checkpoint_argument(args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Any:
    """The checkpoint in a call of a method that loads one."""
    names = ("path", "checkpoint", "checkpoint_dir", "checkpoint_path")
    return args[0] if args else next((kwargs[name] for name in names if kwargs.get(name)), None)


def agent_connectors(policy: Any) -> List[Any]:
    """The list that an old-stack policy itself uses. Early releases have no connectors."""
    connectors: List[Any] = getattr(vars(policy).get("agent_connectors"), "connectors", [])
    return connectors


def connector_filters(policy: Any) -> List[Any]:
    return [connector.filter for connector in agent_connectors(policy) if hasattr(connector, "filter")]


def is_asynchronous(algorithm: Any) -> bool:
    """Whether it samples and learns at once, as APPO and IMPALA do."""
    return "learner_queue_size" in algorithm.config


def learner_groups(algorithm: Any) -> List[Any]:
    group = vars(algorithm).get("learner_group")
    return [] if group is None else [group]


def local_learners(algorithm: Any) -> List[Any]:
    learner = getattr(vars(algorithm).get("learner_group"), "_learner", None)
    return [] if learner is None else [learner]


def remote_learners(algorithm: Any) -> List[Any]:
    """The actors that update weights, in the order of their ranks. In DDPPO those are the workers."""
    if "keep_local_weights_in_sync" in algorithm.config:
        return actors_of(worker_groups(algorithm)[0])
    return list(getattr(vars(algorithm).get("learner_group"), "_workers", None) or ())


def served_by(learner_thread: Any) -> Any:
    """The worker or Learner whose updates this thread runs."""
    return vars(learner_thread).get("local_worker") or current(_THREADS_LEARNER)(learner_thread)


def loaded_policies(worker: Any) -> Dict[str, Any]:
    """A worker's policies by id, without loading those that it has stashed away."""
    policy_map = vars(worker).get("policy_map")
    return {} if policy_map is None else dict(policy_map.cache)


def target_networks(policy: Any) -> List[Any]:
    """Those in use. On GPUs a torch policy has a copy on each, and never updates its `target_model`."""
    networks = vars(policy).get("target_models") or {None: vars(policy).get("target_model")}
    return list({id(network): network for network in networks.values() if network is not None}.values())


def spaces(algorithm: Any) -> List[Tuple[Any, Any]]:
    """The observation and action space of each policy or module."""
    policies = [policy for worker in local_workers(algorithm) for policy in loaded_policies(worker).values()]
    # Besides the modules, this lists the vector env as "__env__".
    listed = vars(algorithm).get("spaces") or {}
    if not listed and has_checkpointable_runners(algorithm):
        runners = [runner for runner in local_workers(algorithm) if vars(runner).get("env") is not None]
        listed = runners[0].get_spaces() if runners and hasattr(runners[0], "get_spaces") else {}
    by_module = [pair for name, pair in listed.items() if name != "__env__"]
    return [(policy.observation_space, policy.action_space) for policy in policies] or by_module
