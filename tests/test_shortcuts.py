"""The shims that only save time must give what stock gives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safe_rllib import safe_config, uninstall

import lab
import walk
from lab import each_sampler, since

pytestmark = pytest.mark.torch_only

LAYERS = st.recursive(st.sampled_from(["plain", "frozen", "stubbed", "absent"]), st.lists, max_leaves=8)


def model_of(layers):
    from torch import nn

    class Frozen(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    if isinstance(layers, list):
        return nn.Sequential(*map(model_of, layers))
    layer = Frozen(1) if layers == "frozen" else nn.Dropout()
    if layers == "stubbed":
        layer.train = lambda mode: layer
    if layers == "absent":
        layer.add_module("optional", None)
    return layer


def modes_after(layers, switches):
    model, modes = model_of([layers]), []
    for switch in switches:
        assert getattr(model, switch)() is model
        modes.append([layer.training for layer in model.modules()])
    return modes


@lab.proves("eval_mode")
@settings(max_examples=40)
@given(LAYERS, st.lists(st.sampled_from(["train", "eval"]), min_size=1, max_size=3))
def test_every_layer_ends_in_the_mode_that_stock_gives_it(layers, switches):
    uninstall()
    stock = modes_after(layers, switches)
    safe_config()
    assert modes_after(layers, switches) == stock


@since(2, 44)
@lab.proves("metric_names")
def test_timers_keep_their_names():
    from ray.rllib.utils.metrics.utils import to_snake_case

    names = ["NumpyToTensor", "GAEv2"] * 2
    stock = list(map(to_snake_case, names))
    safe_config()
    assert list(map(to_snake_case, names)) == stock


COLUMN_FORMS = st.sampled_from(["plain", "packed", "packed rows", "nested", "nested and packed", "absent"])


def column_of(form):
    from ray.rllib.utils.compression import pack

    rows = np.arange(6.0).reshape(3, 2)
    if form.startswith("nested"):
        return {"a": rows, "b": pack(rows) if "packed" in form else rows}
    return {"plain": rows, "packed": pack(rows), "packed rows": np.array(list(map(pack, rows)))}[form]


def decompressed(forms, columns):
    from ray.rllib.policy.sample_batch import SampleBatch

    named = zip(("obs", "new_obs", "state"), forms)
    batch = SampleBatch({"rewards": np.ones(3)})
    batch.update({name: column_of(form) for name, form in named if form != "absent"})
    assert batch.decompress_if_needed(*columns) is batch
    return sorted(batch.accessed_keys), repr(dict(batch))


@lab.proves("plain_batches")
@settings(max_examples=60)
@given(st.tuples(*[COLUMN_FORMS] * 3), st.sampled_from([(), [{"state"}], ["obs"]]))
def test_a_batch_is_decompressed_as_stock_does_it(forms, columns):
    uninstall()
    stock = decompressed(forms, columns)
    safe_config()
    assert decompressed(forms, columns) == stock


@lab.proves("checkpoint_work")
@each_sampler
def test_checkpoint_holds_the_same_state(build, tmp_path, stack):
    safe_config()
    original, restored = (build(lab.config(stack=stack, seed=seed)) for seed in (0, 1))
    original.train()

    def state(*disable):
        uninstall()
        safe_config(disable=disable)
        restored.restore(lab.save(original, tmp_path / str(len(disable))))
        return walk.state_of(restored)

    walk.assert_same(state(), state("checkpoint_work"))


@lab.proves("checkpoint_work")
def test_bounds_are_encoded_as_stock_encodes_them():
    from ray.rllib.utils.serialization import _serialize_ndarray

    zeros, grid = np.zeros(4, "float32"), np.arange(4.0).reshape(2, 2)
    alike = [zeros, zeros.view("int32"), zeros.astype(">f4"), zeros.reshape(2, 2), zeros[:0], np.zeros(())]
    arrays = [*alike, grid, np.asfortranarray(grid), grid.T, np.ones(10**5), [1, 2]] * 2
    stock = list(map(_serialize_ndarray, arrays))
    safe_config()
    assert list(map(_serialize_ndarray, arrays)) == stock
    zeros += 1
    assert _serialize_ndarray(zeros) != stock[0]
