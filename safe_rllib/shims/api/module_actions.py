"""Makes `Algorithm.compute_single_action` work on the new stack, through the connectors that sampling uses.

Symptom: "'SingleAgentEnvRunner' object has no attribute 'get_policy'".
Cause: the method is written for the old stack's policies.
Upstream: https://github.com/ray-project/ray/issues/49226
"""

import contextlib
import functools
from typing import Any, Tuple

import tree

from safe_rllib.core import releases
from safe_rllib.core.errors import ConfigError
from safe_rllib.core.patcher import Args, Kwargs, Original, replace
from safe_rllib.core.shim import Shim, Target
from safe_rllib.envs import spaces

_INPUTS = {
    "observation": "obs",
    "state": "state_in",
    "prev_action": "prev_actions",
    "prev_reward": "prev_rewards",
}


def _agent_for(runner: Any, module_id: str) -> Any:
    """The connectors know agents, not modules. Any agent with the module's spaces will do."""
    observed, acted = releases.spaces_by_agent(runner._env_to_module)
    module = runner.module[module_id]
    fitting = [
        agent
        for agent, space in observed.spaces.items()
        if space == module.observation_space and acted[agent] == module.action_space
    ]
    with contextlib.suppress(AttributeError, TypeError):  # The mapping may need a real episode.
        fitting.sort(key=lambda agent: runner.config.policy_mapping_fn(agent, None) != module_id)
    if not fitting:
        raise ConfigError(f"No agent of the env has the spaces of the module {module_id!r}.")
    return fitting[0]


def _episode(runner: Any, agent: Any, module: Any, call: Kwargs) -> Any:
    """An episode that stands at the observation. It has a step before that if the call says what it was."""
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.utils.numpy import convert_to_numpy
    from ray.rllib.utils.spaces.space_utils import get_dummy_batch_for_space

    def own(value: Any) -> Any:
        return value if agent is None else {agent: value}

    pipeline, info = runner._env_to_module, call["info"] or {}
    known = {
        "observation_space": pipeline.input_observation_space,
        "action_space": pipeline.input_action_space,
    }
    observation = spaces.fitted(call["observation"], _part(known["observation_space"], agent))
    if agent is None:
        episode = SingleAgentEpisode(**known)
    else:
        episode = MultiAgentEpisode(**known, agent_to_module_mapping_fn=lambda *_: call["policy_id"])
    episode.add_env_reset(
        **{"observation" if agent is None else "observations": own(observation)}, infos=own(info)
    )
    if not _has_state(call) and call["prev_action"] is None and call["prev_reward"] is None:
        return episode
    initial, action = convert_to_numpy(module.get_initial_state()), call["prev_action"]
    state = tree.unflatten_as(initial, tree.flatten(call["state"])) if _has_state(call) else initial
    if action is None:
        action = get_dummy_batch_for_space(module.action_space, batch_size=0)
    outputs = own({"state_out": convert_to_numpy(state)} if initial else {})
    episode.add_env_step(
        own(observation), own(action), own(call["prev_reward"] or 0.0), own(info), extra_model_outputs=outputs
    )
    return episode


def _act(call: Kwargs, runner: Any) -> Tuple[Any, Any, Any]:
    from ray.rllib.utils.spaces import space_utils

    config, module_id, agent, module = runner.config, call["policy_id"], None, runner.module
    known = list(module.keys()) if releases.is_multi_agent(config) else ["default_policy"]
    if module_id not in known:
        raise ConfigError(f"There is no module {module_id!r}. Pass policy_id, one of {known}.")
    if releases.is_multi_agent(config):
        agent, module = _agent_for(runner, module_id), module[module_id]
    explore = config.explore if call["explore"] is None else call["explore"]
    episodes = [_episode(runner, agent, module, call)]
    context = {"rl_module": runner.module, "episodes": episodes, "explore": explore, "shared_data": {}}
    with contextlib.ExitStack() as stack:
        for connector in runner._env_to_module.connectors:
            if "FrameStacking" in type(connector).__name__:
                raise ConfigError(
                    "compute_single_action() has one observation, but FrameStacking needs earlier ones. "
                    "Stack the frames in an env wrapper, or run the connectors on an episode of your own."
                )
            if hasattr(connector, "_update_stats"):  # Acting must not change a filter.
                stack.callback(replace(connector, "_update_stats", False))
        batch = runner._env_to_module(**context)
    if explore:
        outputs = runner.module.forward_exploration(batch, t=call["timestep"])
    else:
        outputs = runner.module.forward_inference(batch)
    outputs = runner._module_to_env(batch=outputs, **context)
    extra = {key: _part(column[0], agent) for key, column in outputs.items()}
    action = extra.pop("actions")
    for_env = extra.pop("actions_for_env", action)
    structure = space_utils.get_base_struct_from_space(module.action_space)
    if call["unsquash_action"]:
        for_env = space_utils.unsquash_action(action, structure)
    elif call["unsquash_action"] is False:
        clips = config.clip_actions if call["clip_action"] is None else call["clip_action"]
        for_env = space_utils.clip_action(action, structure) if clips else action
    return spaces.shift_back(for_env, module.action_space), extra.pop("state_out", []), extra


def _part(by_agent: Any, agent: Any) -> Any:
    return by_agent if agent is None else by_agent[agent]


def _has_state(call: Kwargs) -> bool:
    return call["state"] is not None and len(call["state"]) > 0


def _compute_single_action(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    if not releases.uses_runners(algorithm):
        return wrapped(**kwargs)
    if kwargs["input_dict"] is not None:
        kwargs.update({name: kwargs["input_dict"].get(column) for name, column in _INPUTS.items()})
    if kwargs["observation"] is None:
        raise ConfigError("compute_single_action() needs an observation.")
    if kwargs["timestep"] is None:
        kwargs["timestep"] = algorithm.metrics.peek(
            ("env_runners", "num_env_steps_sampled_lifetime"), default=0
        )
    act, local = functools.partial(_act, kwargs), releases.local_workers(algorithm)
    if local:
        result = act(local[0])
    else:
        [result] = algorithm.env_runner_group.foreach_env_runner(
            act, remote_worker_ids=[1], local_env_runner=False
        )
    return result if _has_state(kwargs) or kwargs["full_fetch"] else result[0]


SHIM = Shim(
    name="module_actions",
    summary="Makes Algorithm.compute_single_action work on the new API stack.",
    targets=(
        Target(
            "ray.rllib.algorithms.algorithm:Algorithm.compute_single_action",
            _compute_single_action,
            ("observation", "state", "policy_id", "input_dict", "unsquash_action"),
            since=(2, 38),
        ),
    ),
)
