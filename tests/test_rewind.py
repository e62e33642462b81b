import numpy as np
import pytest

from safe_rllib import SafeRLlibError, safe_config
from safe_rllib.core import frameworks, releases
from safe_rllib.demo.toy import mean_return
from safe_rllib.shims.updates import _snapshots

import lab
from lab import BadRewards, each_stack


def learning_rate(algorithm):
    owner = lab.trainer(algorithm)
    if lab.TORCH:
        return _snapshots._optimizers(owner)[0].param_groups[0]["lr"]
    return float(frameworks.read(owner, _snapshots._learning_rates(owner)[0]))


@each_stack
def test_goes_back_several_iterations_a_bounded_number_of_times(build, warnings, stack):
    fault = BadRewards()
    algorithm = build(
        safe_config(lab.config(stack=stack, fault=fault, minibatch=10), on_divergence="rewind", patience=1)
    )
    lab.train(algorithm, 5)
    fifth = lab.snapshot(algorithm)
    assert lab.train(algorithm, 7)["safe_rllib"]["rewinds"] == 0
    assert len(lab.trainer(algorithm)._safe_rllib_copies) == 2

    fault.on = True
    with pytest.raises(SafeRLlibError, match="Rewinding 3 times has not helped"):
        algorithm.train()
    assert learning_rate(algorithm) == pytest.approx(0.01 / 1000)
    is_learning_rate = np.isclose(fifth, 0.01, rtol=1e-7, atol=0)  # Keras may list it among the variables.
    assert np.array_equal(fifth[~is_learning_rate], lab.snapshot(algorithm)[~is_learning_rate])
    if stack == "new" and lab.RAY >= (2, 40):
        sampler, learner = algorithm.env_runner.module.state_dict(), lab.network(algorithm).state_dict()
        assert all((learner[name].cpu() == weight).all() for name, weight in sampler.items())
    assert sum("Rewound to the weights of iteration 5" in warning for warning in warnings()) == 3


@pytest.mark.torch_only
@pytest.mark.parametrize("stack", lab.STACKS if lab.RAY >= (2, 6) else ["old"])
def test_rescues_a_run_whose_scheduled_learning_rate_is_far_too_high(build, stack):
    sizes = {"train_batch_size": 200, "rollout_fragment_length": 200, "minibatch": 100, "epochs": 4}
    config = lab.config(stack=stack, gamma=0.0, metrics_num_episodes_for_smoothing=20, **sizes)
    schedule = [[0, 10.0], [10**6, 9.0]]
    setattr(config, "lr_schedule" if stack == "old" else "lr", schedule)
    if stack == "new" and lab.RAY >= (2, 40):
        config.rl_module(model_config={"fcnet_hiddens": [16], "log_std_clip_param": 1e9})
    with pytest.raises(SafeRLlibError):
        lab.train(build(safe_config(config)), 20)

    algorithm = build(safe_config(config, on_divergence="rewind"))
    result = lab.train(algorithm, 20)
    rewinds = result["safe_rllib"]["rewinds"]
    assert learning_rate(algorithm) == pytest.approx(10 / 10**rewinds, rel=0.01)
    assert rewinds > 0 and np.isfinite(mean_return(result))


@lab.proves("rewind")
def test_run_outlives_a_stall_only_if_it_may_rewind(build):
    class OneIteration(BadRewards):
        def __call__(self, env, observation, reward):
            self.on = env.total_steps < 100
            return super().__call__(env, observation, reward)

    config = safe_config(lab.config(stack=lab.STACKS[-1], fault=OneIteration(), minibatch=10), patience=1)
    with pytest.raises(SafeRLlibError, match="has stopped learning"):
        build(config).train()
    algorithm = build(safe_config(config, on_divergence="rewind"))
    assert algorithm.train()["safe_rllib"]["rewinds"] == 1
    assert learning_rate(algorithm) == pytest.approx(0.001)


@pytest.mark.torch_only
def test_target_network_in_use_on_a_gpu_goes_back_too(build):
    algorithm = build(safe_config(lab.config("SAC"), on_divergence="rewind"))
    target = lab.target_as_on_a_gpu(algorithm)
    _snapshots.forget(algorithm.get_policy())
    _snapshots.save(algorithm.get_policy())
    before = lab.flat(target.state_dict())
    algorithm.train()
    assert not np.array_equal(before, lab.flat(target.state_dict()))
    _snapshots.rewind(algorithm.get_policy(), 0.1)
    assert np.array_equal(before, lab.flat(target.state_dict()))


def test_never_goes_back_beyond_a_restored_checkpoint(build, tmp_path):
    fault = BadRewards()
    config = safe_config(lab.config(fault=fault, minibatch=10), on_divergence="rewind", patience=1)
    algorithm = build(config)
    algorithm.train()
    saved, checkpoint = lab.weights(algorithm), lab.save(algorithm, tmp_path)
    algorithm.restore(checkpoint)
    fault.on = True
    with pytest.raises(SafeRLlibError, match="has not helped"):
        algorithm.train()
    assert np.array_equal(saved, lab.weights(algorithm))


@pytest.mark.slow
@pytest.mark.torch_only
@lab.since(2, 40)
def test_remote_learner_is_rewound(build):
    config = lab.config(stack="new", fault=BadRewards(on=True), learners=1, minibatch=10)
    algorithm = build(safe_config(config, on_divergence="rewind", patience=1))
    with pytest.raises(SafeRLlibError, match="has not helped"):
        algorithm.train()
    [actor] = releases.remote_learners(algorithm)
    rate = lab.ray.get(actor.apply.remote(lambda learner: learner.get_optimizer().param_groups[0]["lr"]))
    assert rate == pytest.approx(0.01 / 1000)
