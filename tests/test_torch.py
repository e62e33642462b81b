"""What only torch can show: single spoiled gradients, buffers, mixed precision and distribution checks."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safe_rllib import SafeRLlibError, safe_config, uninstall
from safe_rllib.demo.toy import RAY

import lab
from lab import BadRewards, each_stack, since

pytestmark = pytest.mark.torch_only
torch = pytest.importorskip("torch")


@each_stack
@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e20])
def test_each_spoiled_gradient_is_one_skip(build, warnings, stack, value):
    safe_config()
    algorithm = build(lab.config(stack=stack))
    log = lab.spoil_gradient(algorithm, value, every=3)
    assert lab.skipped(lab.train(algorithm, 7)) == log.spoiled > 0
    assert np.isfinite(lab.snapshot(algorithm)).all()
    [warning] = warnings()
    assert repr(log.name) in warning


@each_stack
def test_large_gradient_that_adam_can_hold_is_applied(build, stack):
    safe_config()
    algorithm = build(lab.config(stack=stack))
    lab.spoil_gradient(algorithm, 1e17)
    assert lab.skipped(algorithm.train()) == 0
    assert np.isfinite(lab.snapshot(algorithm)).all()


@since(2, 44)
def test_rllibs_own_skip_flag_skips(build):
    config = lab.config(stack="new", fault=BadRewards(on=True), torch_skip_nan_gradients=True)
    stock = build(config)
    stock.train()
    assert np.isnan(lab.weights(stock)).any()
    assert lab.skipped(build(safe_config(config)).train()) > 0


@lab.proves("distribution_checks")
def test_nan_row_is_skipped_where_distributions_would_raise(build):
    config = lab.config()

    def spoiled():
        algorithm = build(config)
        for layer in lab.network(algorithm).modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_hook(lambda _, __, out: out * math.nan if len(out) == 50 else None)
        return algorithm

    with pytest.raises(ValueError, match="Expected parameter loc"):
        spoiled().train()
    safe_config()
    assert lab.skipped(spoiled().train()) >= 4


@each_stack
@pytest.mark.parametrize(
    "mistake",
    [
        lambda: torch.distributions.Bernoulli(probs=torch.tensor(1.5)),
        lambda: torch.distributions.Normal(0.0, -1.0),
        lambda: torch.distributions.Categorical(probs=torch.tensor([2.0, -1.0])),
        lambda: torch.distributions.Categorical(logits=torch.zeros(2)).log_prob(torch.tensor(0.5)),
    ],
)
def test_distribution_error_with_sound_gradients_still_raises(build, stack, mistake):
    safe_config()
    algorithm = build(lab.config(stack=stack))
    before = lab.weights(algorithm)

    def misuse(layer, inputs, output):
        if len(output) == 50:
            mistake()

    for layer in lab.network(algorithm).modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(misuse)
    with pytest.raises(ValueError, match="but found invalid values"):
        algorithm.train()
    assert np.array_equal(before, lab.weights(algorithm))


@each_stack
def test_running_statistics_are_put_back(build, stack):
    safe_config()
    algorithm = build(lab.config(stack=stack))
    layers = [layer for layer in lab.network(algorithm).modules() if isinstance(layer, torch.nn.Linear)]
    norm = layers[0].norm = torch.nn.BatchNorm1d(layers[0].out_features, affine=False)
    norm.to(layers[0].weight.device)
    norm._non_persistent_buffers_set.update(norm._buffers)  # The workers' networks have no such layer.
    factor = [math.nan]
    layers[0].register_forward_hook(
        lambda _, __, out: norm.train()(out * factor[0]) if len(out) == 50 else None
    )
    assert lab.skipped(algorithm.train()) >= 4
    assert (norm.running_mean == 0).all() and norm.num_batches_tracked == 0
    factor[0] = 1.0
    algorithm.train()
    assert norm.running_mean.isfinite().all() and norm.num_batches_tracked >= 4


@each_stack
def test_custom_post_processing_is_checked_too(build, stack):
    safe_config()
    algorithm = build(lab.config(stack=stack))
    before, owner = lab.weights(algorithm), lab.trainer(algorithm)

    def spoil_in_place(optimizer, loss):
        optimizer.param_groups[0]["params"][0].grad.fill_(math.nan)
        return {}

    owner.extra_grad_process = spoil_in_place
    owner.postprocess_gradients = lambda gradients: {p: g * math.nan for p, g in gradients.items()}
    assert lab.skipped(algorithm.train()) >= 4
    assert np.array_equal(before, lab.weights(algorithm))


@given(
    st.lists(st.sampled_from([-math.inf, -1.0, 0.0, 0.5, 1.0, 3.0, math.nan]), min_size=6, max_size=6),
    st.integers(-1, 2),
)
def test_distributions_accept_and_refuse_what_they_do_on_stock(numbers, index):
    first, second, sample = torch.tensor(numbers).split(2)
    uses = [
        lambda: torch.distributions.Normal(first, second).log_prob(sample),
        lambda: torch.distributions.OneHotCategorical(logits=first).probs,
        lambda: torch.distributions.Categorical(logits=first).log_prob(torch.tensor(index)),
        lambda: torch.distributions.Categorical(probs=second).log_prob(sample[0]),
    ]

    def outcome(use):
        try:
            return repr(use())
        except ValueError as error:
            return str(error)

    uninstall()
    stock = list(map(outcome, uses))
    safe_config()
    assert list(map(outcome, uses)) == stock


def with_scaler(build, scale):
    config = lab.config(stack="new", _torch_grad_scaler_class=lambda: torch.amp.GradScaler("cpu", scale))
    algorithm = build(safe_config(config))
    return algorithm, lab.trainer(algorithm)._grad_scalers["default_policy"]


@since(2, 40)
def test_routine_overflow_of_a_scaler_is_no_fault(build, warnings):
    algorithm, scaler = with_scaler(build, 2.0**16)
    log = lab.spoil_gradient(algorithm, math.inf, every=3)
    before = lab.weights(algorithm)
    assert lab.skipped(lab.train(algorithm, 2)) == 0
    assert scaler.get_scale() == 2.0 ** (16 - log.spoiled) < 2.0**16
    assert np.isfinite(lab.snapshot(algorithm)).all()
    assert not np.array_equal(before, lab.weights(algorithm))
    assert not warnings()


@since(2, 40)
def test_overflow_that_no_scale_cures_stops_the_run(build):
    algorithm, scaler = with_scaler(build, 16.0)
    lab.spoil_gradient(algorithm)
    with pytest.raises(SafeRLlibError, match="stopped learning"):
        lab.train(algorithm, 20)
    assert scaler.get_scale() == 1


@each_stack
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"lr": 1e4}, "network has diverged(.|\n)*lower the learning rate"),
        (
            {"fault": lambda _, obs, reward: (obs * 1e5, reward), "model": {"fcnet_activation": "relu"}},
            "huge scale(.|\n)*MeanStdFilter",
        ),
    ],
    ids=["learning rate", "observations"],
)
def test_real_causes_are_named(build, stack, settings, expected):
    safe_config()
    model = {**settings.get("model", {}), **({"log_std_clip_param": 1e9} if RAY >= (2, 38) else {})}
    algorithm = build(lab.config(stack=stack, **{**settings, "model": model}))
    with pytest.raises(SafeRLlibError, match=expected):
        lab.train(algorithm, 30)
    assert np.isfinite(lab.weights(algorithm)).all()


def test_collapsed_log_std_is_named(build):
    safe_config()
    algorithm = build(lab.config())
    lab.network(algorithm)._logits._model[0].bias.data[2:] = -40
    with pytest.raises(SafeRLlibError, match=r"log_std has collapsed(.|\n)*entropy_coeff"):
        lab.train(algorithm, 30)
