"""Torch models with parts that are never trained, and healthy ones that only look so."""

import re
from traceback import FrameSummary
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from ray.rllib.utils.framework import try_import_torch

from safe_rllib import SafeRLlibError, safe_config
from safe_rllib.shims.models import _findings, _parts, _passes

import lab
from lab import each_sampler

pytestmark = pytest.mark.torch_only
torch, nn = try_import_torch()


class Layers:
    """What the model of either stack is made of. `make` gives the body, and `run` the logits."""

    def make_layers(self, settings, outputs):
        self.body, self.head, self.critic = settings["make"](), nn.Linear(8, outputs), nn.Linear(2, 1)
        self.run = settings["run"]


class Model(Layers, TorchModelV2, nn.Module):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, **_):
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        nn.Module.__init__(self)
        self.make_layers(model_config["custom_model_config"], num_outputs)

    def forward(self, input_dict, state, seq_lens):
        self.baseline = self.critic(input_dict["obs"])
        return self.run(self, input_dict["obs"]), state

    def value_function(self):
        return self.baseline[:, 0]


def module_class(settings):
    from ray.rllib.core.rl_module.apis import ValueFunctionAPI
    from ray.rllib.core.rl_module.torch import TorchRLModule

    class Module(Layers, TorchRLModule, ValueFunctionAPI):
        def setup(self):
            self.make_layers(settings, 4)

        def _forward(self, batch, **_):
            return {"action_dist_inputs": self.run(self, batch["obs"])}

        def compute_values(self, batch, embeddings=None):
            return self.critic(batch["obs"])[:, 0]

    return Module


def linear():
    return nn.Linear(2, 8)


def config(stack, run, make=linear, name="PPO", **settings):
    chosen = {"make": make, "run": run}
    if stack == "new":
        return lab.with_module(lab.config(name, stack, **settings), module_class(chosen))
    return lab.config(name, model={"custom_model": Model, "custom_model_config": chosen}, **settings)


def moves(algorithm, pick):
    layer = pick(lab.network(algorithm))
    before = lab.flat(list(layer.parameters()))
    algorithm.train()
    return not np.array_equal(before, lab.flat(list(layer.parameters())))


def line_of(function, offset):
    return re.escape(f"{__file__}, line {function.__code__.co_firstlineno + offset}")


leaves_layers_behind = lab.cpu_only("torch refuses a layer that the model does not take along")


@leaves_layers_behind
@each_sampler
@pytest.mark.parametrize(
    ("make", "pick", "path"),
    [
        pytest.param(
            lambda: [linear()], lambda net: net.body[0], "self.body[0]", marks=lab.proves("torch_untrained")
        ),
        (lambda: {"eyes": linear()}, lambda net: net.body["eyes"], "self.body['eyes']"),
        (lambda: SimpleNamespace(eyes=(linear(),)), lambda net: net.body.eyes[0], "self.body.eyes[0]"),
    ],
)
def test_layer_held_out_of_sight(build, stack, make, pick, path):
    chosen = config(stack, lambda net, rows: net.head(pick(net)(rows)), make)
    assert not moves(build(chosen), pick)
    with pytest.raises(SafeRLlibError, match=f"(?s){re.escape(path)} is in use.*nn.ModuleList"):
        build(safe_config(chosen)).train()


@leaves_layers_behind
@each_sampler
def test_tensor_that_is_no_parameter(build, stack):
    chosen = config(
        stack, lambda net, rows: net.head(rows @ net.body), lambda: torch.ones(2, 8).requires_grad_()
    )
    with pytest.raises(SafeRLlibError, match=r"self.body is in use"):
        build(safe_config(chosen)).train()


def new_layer(net, rows):
    return net.head(nn.Linear(2, 8)(rows))


def late_layer(net, rows):
    net.body = net.body or nn.Linear(2, 8)
    return net.head(net.body(rows))


def new_parameter(net, rows):
    return net.head(rows @ nn.Parameter(torch.ones(2, 8)))


@leaves_layers_behind
@each_sampler
@pytest.mark.parametrize("run", [new_layer, late_layer, new_parameter])
def test_layer_made_in_forward(build, stack, run):
    chosen = config(stack, run, lambda: None)
    if run is new_layer:
        assert moves(build(chosen), lambda net: net.head)  # Stock RLlib has no objection.
    with pytest.raises(SafeRLlibError, match=f"(?s)is made during the forward.*{line_of(run, 1)}.*__init__"):
        build(safe_config(chosen)).train()


@each_sampler
@pytest.mark.parametrize("cut", [lambda logits: logits.detach(), lambda logits: logits.data])
def test_detached_output(build, stack, cut):
    chosen = config(stack, lambda net, rows: cut(net.head(net.body(rows))))
    assert not moves(build(chosen), lambda net: net.head)
    with pytest.raises(SafeRLlibError, match=r"self.body, self.head gets no gradient.*detached"):
        build(safe_config(chosen)).train()


@lab.since(2, 40)
def test_one_detached_module_among_several(build):
    from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModuleSpec

    runs = {
        "well": lambda net, x: net.head(net.body(x)),
        "sick": lambda net, x: net.head(net.body(x)).detach(),
    }
    specs = {id_: RLModuleSpec(module_class({"make": linear, "run": run})) for id_, run in runs.items()}
    chosen = lab.two_policies(lab.config(stack="new"))
    chosen.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
    with pytest.raises(SafeRLlibError, match=r"policy 'sick', self.body, self.head gets no gradient"):
        build(safe_config(chosen)).train()


def detached_body(net, rows):
    net.features = net.body(rows)
    return net.head(net.features.detach())


def body_without_gradients(net, rows):
    with torch.no_grad():
        features = net.body(rows)
    return net.head(features)


def body_through_lists(net, rows):
    return net.head(rows.new_tensor(net.body(rows).tolist()))


@each_sampler
@pytest.mark.parametrize(
    ("run", "why"),
    [
        (detached_body, f"detached at {line_of(detached_body, 2)}"),
        (body_without_gradients, "no_grad"),
        (body_through_lists, "leaves the graph"),
    ],
)
def test_cut_that_may_be_meant_gets_one_warning(build, warnings, stack, run, why):
    lab.train(build(safe_config(config(stack, run))), 2)
    [warning] = warnings()
    assert re.search(f"self.body gets no gradient.*{why}.*requires_grad_", warning)


@leaves_layers_behind
@pytest.mark.slow
@lab.since(2, 40)
def test_remote_learner_reports_to_the_driver(build, warnings):
    def run(net, rows):
        return net.head(net.body.hidden[0](rows) + net.body(rows).detach())

    def make():
        layer = linear()
        layer.hidden = [linear()]
        return layer

    with pytest.raises(SafeRLlibError, match=r"self.body is in use"):
        build(safe_config(config("new", run, make, learners=1))).train()
    assert "self.body gets no gradient" in warnings()[0]


class Healthy(nn.Module):
    """Dropout, batch norm, frozen, shared and spare layers, a target network and an unused value head."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(linear(), nn.Dropout(0.3), nn.BatchNorm1d(8))
        script = getattr(torch.jit, "script", nn.Sequential)  # torch 2.16 has no TorchScript.
        self.scripted = script(nn.Sequential(linear()))
        self.shared, self.frozen = [self.encoder], [linear().requires_grad_(False)]
        self.target_encoder, self.spare, self.unused = linear(), linear(), [linear()]
        self.value_head, self.log_std = nn.Linear(8, 1), nn.Parameter(torch.zeros(2))

    def forward(self, rows):
        self.encoder.train(len(rows) > 1)
        with torch.no_grad():
            target = self.target_encoder(rows)
        features = self.shared[0](rows) + self.frozen[0].to(rows)(rows) + self.scripted(rows) + target
        self.value_head(features)
        self.logged = features.detach().mean()
        return features


@pytest.mark.parametrize(
    ("name", "stack"), [*(("PPO", stack) for stack in lab.SAMPLERS), *[("DQN", "old")] * (lab.RAY < (2, 43))]
)
def test_healthy_model_is_untouched_and_raises_no_alarm(build, warnings, name, stack):
    def weights():
        algorithm = build(config(stack, lambda net, rows: net.head(net.body(rows)), Healthy, name))
        assert moves(algorithm, lambda net: net.body.encoder)
        return lab.weights(algorithm)

    stock = weights()
    safe_config()
    assert np.array_equal(weights(), stock)
    assert not warnings()


@pytest.mark.skipif(not hasattr(torch, "compile"), reason="needs torch 2")
def test_compiled_layer_is_left_alone(build, warnings, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # Compiling clears it.

    def make():
        return torch.compile(linear(), backend="eager", fullgraph=True)

    algorithm = build(safe_config(config("old", lambda net, rows: net.head(net.body(rows)), make)))
    assert moves(algorithm, lambda net: net.body) and not warnings()


@leaves_layers_behind
def test_encoder_that_another_policy_trains(build, warnings):
    encoders = []

    def make():
        encoders.append(encoders[0] if encoders else linear())
        return nn.ModuleList(encoders) if len(encoders) == 1 else encoders[:1]

    build(safe_config(lab.two_policies(config("old", lambda net, x: net.head(net.body[0](x)), make)))).train()
    assert not warnings()


def test_halves_of_rllibs_models_that_go_unused(build, warnings):
    class Pair(Model):
        def make_layers(self, settings, outputs):
            spaces = self.obs_space, self.action_space
            self.actor, self.judge = (
                FullyConnectedNetwork(*spaces, outputs, self.model_config, n) for n in "ab"
            )

        def forward(self, input_dict, state, seq_lens):
            self.judge(input_dict)
            return self.actor(input_dict)

        def value_function(self):
            return self.judge.value_function()

    build(safe_config(lab.config(model={"custom_model": Pair}))).train()
    assert not warnings()


@each_sampler
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("PPO", {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 5}),
        ("APPO", {}),
        ("DQN", {}),
        ("SAC", {}),
    ],
)
def test_rllibs_own_models_raise_no_alarm_even_when_checked(build, warnings, monkeypatch, stack, name, model):
    if (name, stack) == ("DQN", "old") and lab.RAY >= (2, 43):
        pytest.skip("stock RLlib cannot build it")
    reports, report = [], _findings.report
    monkeypatch.setattr(_parts, "has_users_layer", lambda *_: True)
    monkeypatch.setattr(_findings, "report", lambda *arguments: reports.append(report(*arguments)))
    algorithm = build(safe_config(lab.config(name, stack, model=model)))
    assert any(algorithm.train() and reports for _ in range(30))
    algorithm.train()
    assert (len(reports), warnings()) == (1, [])


class Box:
    pass


HOLDERS = {
    "[0]": lambda item: [item],
    "['key']": lambda item: {"key": item},
    ".field": lambda item: SimpleNamespace(field=item),
    "[1]": lambda item: (None, item),
}


@given(st.lists(st.sampled_from(sorted(HOLDERS)), max_size=6))
def test_path_of_a_part_leads_to_it(steps):
    held = needle = Box()
    for step in reversed(steps):
        held = HOLDERS[step](held)
    model = Box()
    model.top, model.itself = held, model
    [part] = [part for part in _parts.walk({"id": model}, lambda _: False) if part.value is needle]
    assert part.name == "self.top" + "".join(steps)
    assert eval(part.name, {"self": model}) is needle


@given(st.lists(st.sampled_from(["forward", "helper", "postprocess_trajectory", "get_model_v2"]), max_size=4))
def test_pass_is_found_unless_something_else_lies_between(functions):
    call = FrameSummary(TorchModelV2.__call__.__code__.co_filename, 1, "__call__")
    frames = [FrameSummary("mine.py", line, function) for line, function in enumerate(functions, start=1)]
    assert _passes.site_in_traceback(frames) is None
    is_inside = set(functions) <= {"forward", "helper"}
    expected = _passes.Site("mine.py", len(frames)) if frames else _passes.Site()
    assert _passes.site_in_traceback([call, *frames]) == (expected if is_inside else None)
