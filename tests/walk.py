"""Walks everything that an algorithm's parts hold. It knows nothing of what the library saves."""

import collections
import numbers

import numpy as np

from safe_rllib.core import frameworks, releases

import lab

# Names of what does not shape training: statistics, scratch space, settings and the envs.
IGNORED = (
    *(
        "config",
        "metrics",
        "_safe_rllib",
        "_timer",
        "_stats",
        "stats",
        "_last_",
        "last_",
        "_loaded_",
        "_states",
        "_is_ratio",
        "_q_func_vars",
        "_grads_and_vars",
        "_dummy",
    ),
    *(
        "view_req",
        "_features",
        "_value_out",
        "tower_stats",
        "_lock",
        "_sess",
        "_learner_thread",
        "_gpu_loader",
    ),
    *(
        "_space",
        "rng",
        "_state_inputs",
        "_re_trace",
        "agent_collectors",
        "_in_queue",
        "_learner_connector",
        "training",
        "_learner_state",
        "_submitted",
        "_preprocessor",
        "_hit_count",
        "td_error",
        "epsilon_schedule",
        "_start_time",
    ),
)
KEPT = ("running_stats", "last_update_ts", "_last_update")
# On a GPU, an old-stack policy works with copies of these, and leaves them as they were built.
UNUSED = ("unwrapped_model", "model_variables", "target_model", "target_model_variables") * lab.GPU
OWN_CLASSES = ("ray.rllib", "torch.optim", "torch.nn")


def walk(value, path, found, seen, trainer):
    if lab.TORCH and hasattr(value, "requires_grad"):
        found[path] = ("tensor", value.detach().cpu().numpy().copy())
    elif type(value).__module__.startswith("tensorflow") and hasattr(value, "assign"):
        found[path] = ("variable", frameworks.read(trainer, value))
    elif isinstance(value, (numbers.Number, np.ndarray)):
        found[path] = (type(value).__name__ if "param_groups" in path else "number", np.array(value))
    elif id(value) not in seen or isinstance(value, tuple):
        seen[id(value)] = value
        for key, child in children(value):
            walk(child, f"{path}/{key}", found, seen, trainer)


def children(value):
    if isinstance(value, (list, tuple, collections.deque)):
        return list(enumerate(value))
    if not isinstance(value, dict) and not type(value).__module__.startswith(OWN_CLASSES):
        return []
    if type(value).__name__ == "LambdaDefaultDict":  # Its entries are made on first use.
        return [("default_policy", value["default_policy"])]
    if type(value).__name__ == "MeanStdFilter" and "buffer" in vars(value):  # Its buffer is scratch space.
        return [pair for pair in vars(value).items() if pair[0] != "buffer"]
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    items = (
        dict.items(value) if isinstance(value, dict) else {**getattr(value, "__dict__", {}), **slots}.items()
    )
    named = [(key if isinstance(key, str) else index, child) for index, (key, child) in enumerate(items)]
    return [pair for pair in named if is_state(str(pair[0])) and pair[0] not in UNUSED]


def is_state(name):
    return any(word in name for word in KEPT) or not any(word in name for word in IGNORED)


def state_of(algorithm):
    """Every number and array, by its path. A sampler never uses its value head, and is sent none."""
    [worker, *_] = releases.local_workers(algorithm)
    trainer = lab.trainer(algorithm)
    parts = {"trainer": trainer, "counters": algorithm._counters, "buffer": algorithm.local_replay_buffer}
    parts.update(
        {name: vars(worker).get(name) for name in ("module", "_env_to_module", "filters", "policy_map")}
    )
    parts["iteration"] = algorithm.iteration
    if not lab.TORCH:
        parts["weights"], parts["moments"] = lab.weights(algorithm), lab.optimizer_state(algorithm)
    found = {}
    walk(parts, "", found, {}, trainer)
    if lab.RAY == (2, 39):  # Its Learners and runners both number their weights anew.
        found.pop("/trainer/_weights_seq_no", None)
    return {path: value for path, value in found.items() if not path.startswith("/module/_modules/vf")}


def differences(first, second):
    """An entry that is made on first use, with the value 0, equals one that is not there yet."""
    absent = ("number", np.array(0))
    pairs = {path: (first.get(path, absent), second.get(path, absent)) for path in {*first, *second}}
    return "\n".join(
        sorted(
            " ".join(f"{path}: {a[1]!s:.40} {b[1]!s:.40}".split())
            for path, (a, b) in pairs.items()
            if a[0] != b[0] or not np.array_equal(a[1], b[1])
        )
    )


def assert_same(first, second):
    found = differences(first, second)
    assert not found, found
