"""Small configs for every release and framework, ways to spoil a run, and probes into an algorithm."""

import json
import math
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import ray
import tree
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.rllib.env.multi_agent_env import make_multi_agent
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.utils.framework import try_import_tf

from safe_rllib.core import carrier, learners, releases
from safe_rllib.demo import toy
from safe_rllib.demo.toy import RAY, Chase, gym
from safe_rllib.shims import SHIMS

FRAMEWORK = os.environ["LAB_FRAMEWORK"]
TORCH = FRAMEWORK == "torch"
GPU = bool(os.environ.get("LAB_GPU"))
if FRAMEWORK == "tf2":
    try_import_tf()[0].enable_eager_execution()

HAS_LEARNERS = RAY >= (2, 4) and (TORCH or (FRAMEWORK == "tf2" and RAY < (2, 38)))
STACKS = ["old", "new"] if HAS_LEARNERS else ["old"]
if FRAMEWORK == "tf2":
    STACKS += [f"{stack}-traced" for stack in STACKS]
NEW_STACKS = [stack for stack in STACKS if "new" in stack]

WITHOUT_LIBRARY = Path(__file__).with_name("without_library")

SAMPLERS = ["old", "new"] if RAY >= (2, 38) else ["old"]
each_sampler = pytest.mark.parametrize("stack", SAMPLERS)
each_stack = pytest.mark.parametrize("stack", STACKS)


def cpu_only(reason):
    return pytest.mark.skipif(GPU, reason=f"on a GPU, {reason}")


def since(*release):
    return pytest.mark.skipif(release > RAY, reason=f"needs Ray {releases.spell(release)}")


def proves(*shims, on="torch"):
    """Marks a test that shows these shims' fault without them, and the right result with them."""
    return pytest.mark.proves.with_args(*shims * (on == FRAMEWORK))


def has_fault(name):
    """Whether a shim's gates say that this release needs it."""
    return any(target.is_in(RAY) for shim in SHIMS if shim.name == name for target in shim.targets)


class DiscreteChase(Chase):
    def __init__(self, env_config=None):
        super().__init__(env_config)
        self.action_space = gym.spaces.Discrete(2)

    def step(self, action):
        return super().step(action - 0.5)


class TwoChasers(make_multi_agent(Chase)):
    """Agents 0 and 1. The fault strikes agent 1 only."""

    def __init__(self, env_config):
        super().__init__({"num_agents": 2})
        (self.envs if RAY >= (2, 3) else self.agents)[1].env_config = env_config


class BadRewards:
    """An env fault that a test switches on and off. It reaches only envs in the test's own process."""

    def __init__(self, on=False, reward=math.nan, every=10):
        self.on, self.reward, self.every = on, reward, every

    def __call__(self, env, observation, reward):
        return (
            observation,
            self.reward if self.on and env.total_steps % self.every == 5 % self.every else reward,
        )

    def __deepcopy__(self, memo):
        return self


_SETTINGS = {
    "PPO": {"minibatch": 50, "epochs": 2},
    "APPO": {"rollout_fragment_length": 50, "use_kl_loss": True, "epochs": 1},
    "IMPALA": {"rollout_fragment_length": 50},
    "DQN": {"env": DiscreteChase, "hiddens": [8], "target_network_update_freq": 20},
    "SAC": {},
}


def config(name="PPO", stack="old", fault=None, model=None, disable=(), **settings):
    """A config whose iteration takes about 100 env steps and a few updates."""
    new = "new" in stack
    result = algorithm_class(name).get_default_config() if RAY >= (2, 2) else _default_config_object(name)
    result.framework(FRAMEWORK, eager_tracing="traced" in stack)
    common = {
        "env": Chase,
        "env_config": {} if fault is None else {"fault": fault},
        "workers": 0,
        "worker_cpus": 0,
        "num_gpus": 0,
        "seed": 0,
        "lr": 0.01,
        "gamma": 0.5,
        "train_batch_size": 100,
        "rollout_fragment_length": 100,
        "min_time_s_per_iteration": 0,
        "min_sample_timesteps_per_iteration": 100,
        "disable_env_checking": True,
        "log_level": "ERROR",
        "log_sys_usage": False,
    }
    if new:
        common["learners"] = 0
    if GPU and settings.get("learners", 0) < 2:  # NCCL needs a device for each Learner.
        common["num_gpus_per_learner" if new else "num_gpus"] = 0.2  # Some tests run several algorithms.
    if name in ("DQN", "SAC"):
        common.update(_replay_settings(result, name, new))
    if name in ("APPO", "IMPALA"):  # Their learner threads are asynchronous.
        common.update(min_time_s_per_iteration=0.3, learner_queue_timeout=3)
        common.update({"create_env_on_local_worker": True} if RAY < (2, 5) else {})  # Or it samples nothing.
        common.update({"_validate_config": False} if (2, 41) <= RAY < (2, 43) else {})  # For a local Learner.
    toy.configure(result, new_stack=new, **{**common, **_SETTINGS.get(name, {}), **settings})
    if isinstance(fault, BadRewards):
        unguarded_env(result, *disable)
    model = {"fcnet_hiddens": [16], **(model or {})}
    if new and RAY >= (2, 38):
        result.rl_module(model_config=model)
    else:
        result.model.update(model)
    return result


def unguarded_env(config, *more):
    """Let bad env values through to the update. A plain string carries the option and installs nothing."""
    config.extra_python_environs_for_worker = {
        carrier.VARIABLE: carrier.encode({"disable": ["env_values", *more]})
    }
    return config


def algorithm_class(name):
    return ALGORITHMS[name]()[0]


def _default_config_object(name):
    module = __import__(algorithm_class(name).__module__, fromlist=["_"])
    return getattr(module, f"{algorithm_class(name).__name__}Config")()


def _replay_settings(config, name, new):
    settings = {"rollout_fragment_length": 10, "train_batch_size": 32}
    if new:
        settings["_train_batch_size_per_learner"] = 32
    else:
        config.replay_buffer_config = {
            "_enable_replay_buffer_api": True,
            "type": "MultiAgentPrioritizedReplayBuffer",
            "capacity": 2000,
            "prioritized_replay_alpha": 0.6,
            "prioritized_replay_beta": 0.4,
            "prioritized_replay_eps": 1e-6,
        }
    if RAY < (2, 1):
        config.replay_buffer_config["learning_starts"] = 20
    else:
        settings["num_steps_sampled_before_learning_starts"] = 20
    if name == "SAC" and not new:
        config.q_model_config["fcnet_hiddens"] = config.policy_model_config["fcnet_hiddens"] = [16]
    if name == "SAC" and new:
        settings["lr"] = None
    return settings


def with_module(config, module_class):
    """Make a new-stack `config` use a custom RLModule."""
    from ray.rllib.core.rl_module import rl_module

    if RAY >= (2, 38):
        return config.rl_module(rl_module_spec=rl_module.RLModuleSpec(module_class))
    return config.rl_module(rl_module_spec=rl_module.SingleAgentRLModuleSpec(module_class))


def with_runners(config):
    """Make a new-stack `config` sample with EnvRunners, also where those are not yet the rule."""
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    if RAY >= (2, 21):
        config.enable_env_runner_and_connector_v2 = True
    else:
        config.env_runner_cls = MultiAgentEnvRunner if config.is_multi_agent() else SingleAgentEnvRunner
    return config


def two_policies(config):
    """Make `config` train the policies "well" and "sick", of which only the second meets its fault."""
    config.env = TwoChasers
    return config.multi_agent(
        policies={"well": PolicySpec(), "sick": PolicySpec()},
        policy_mapping_fn=lambda agent, *_, **__: ["well", "sick"][agent],
    )


def trainer(algorithm, policy_id="default_policy"):
    """The local Learner, or else the policy."""
    local = releases.local_learners(algorithm)
    return local[0] if local else algorithm.get_policy(policy_id)


def network(algorithm, policy_id="default_policy"):
    owner = trainer(algorithm, policy_id)
    return owner.module[policy_id] if releases.local_learners(algorithm) else owner.model


def target_as_on_a_gpu(algorithm):
    """Returns the target network in use. As on a GPU, it is now a copy of the policy's `target_model`."""
    policy = algorithm.get_policy()
    policy.target_models = {policy.model: pickle.loads(pickle.dumps(policy.target_models[policy.model]))}
    return policy.target_models[policy.model]


def flat(structure):
    leaves = [leaf.detach().cpu() if hasattr(leaf, "detach") else leaf for leaf in tree.flatten(structure)]
    return np.concatenate([np.zeros(0), *(np.ravel(np.asarray(leaf, np.float64)) for leaf in leaves)])


def weights(algorithm, policy_id="default_policy"):
    """Everything in the network, running statistics included."""
    if TORCH:
        return flat(list(network(algorithm, policy_id).state_dict().values()))
    if releases.local_learners(algorithm):
        return flat(network(algorithm, policy_id).variables)
    return flat(algorithm.get_policy(policy_id).get_weights())


def optimizers(algorithm):
    owner, is_learner = trainer(algorithm), bool(releases.local_learners(algorithm))
    return tree.flatten(learners.module_optimizers(owner)) if is_learner else owner._optimizers


def optimizer_state(algorithm):
    """The moments and step counts of every optimizer."""
    if TORCH:
        return flat([list(state.values()) for own in optimizers(algorithm) for state in own.state.values()])
    variables = [variable for optimizer in optimizers(algorithm) for variable in optimizer.variables()]
    return flat(trainer(algorithm).get_session().run(variables) if FRAMEWORK == "tf" else variables)


def snapshot(algorithm):
    return np.concatenate([weights(algorithm), optimizer_state(algorithm)])


def save(algorithm, folder):
    saved = algorithm.save(str(folder))
    return saved if isinstance(saved, str) else saved.checkpoint.path


def load(checkpoint, stack="old"):
    if RAY >= (2, 1):
        return algorithm_class("PPO").from_checkpoint(checkpoint)
    algorithm = algorithm_class("PPO")(config(stack=stack))  # There is no `from_checkpoint` yet.
    algorithm.restore(checkpoint)
    return algorithm


def sample(algorithm):
    """A batch from an old-stack algorithm's own worker."""
    return releases.local_workers(algorithm)[0].sample().as_multi_agent().policy_batches["default_policy"]


def train(algorithm, iterations):
    return [algorithm.train() for _ in range(iterations)][-1]


class Hung(BaseException):
    pass


def within(seconds, action):
    """Call `action`, and raise `Hung` if it takes longer."""

    def interrupt(*_):
        raise Hung

    handler, timer = signal.signal(signal.SIGALRM, interrupt), signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return action()
    finally:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *timer)


def skipped(result):
    return result["safe_rllib"]["skipped_updates"]


def spoil_gradient(algorithm, value=math.nan, every=1):
    """In torch, set one parameter's gradient to `value` in every `every`-th backward pass."""
    log = SimpleNamespace(passes=0, spoiled=0)
    log.name, parameter = next(
        pair for pair in network(algorithm).named_parameters() if pair[1].requires_grad
    )

    def spoil(gradient):
        log.passes += 1
        if log.passes % every:
            return gradient
        log.spoiled += 1
        return gradient.new_full(gradient.shape, value)

    log.stop = parameter.register_hook(spoil).remove
    return log


def run_python(script, *arguments, address=None):
    """Run a script as a driver of the Ray at `address`, or of the tests' own. Returns its last line."""
    address = address or ray._private.worker.global_worker.gcs_client.address
    command = [sys.executable, str(script), address, *map(str, arguments)]
    return subprocess.check_output(command, text=True, timeout=280).splitlines()[-1]


def run_job(name, *arguments, address=None):
    return json.loads(run_python(Path(__file__).with_name("jobs.py"), name, *arguments, address=address))
