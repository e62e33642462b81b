"""Scripts that the tests run in fresh processes: `jobs.py ADDRESS NAME [ARG ...]`."""

import json
import sys
from pathlib import Path

import ray


def resume(checkpoint, stack):
    """Load a checkpoint without calling `safe_config()`, spoil the updates, and report what happens."""
    import lab

    algorithm = lab.load(checkpoint, stack)
    before = lab.weights(algorithm)
    lab.spoil_gradient(algorithm)
    return {**algorithm.train()["safe_rllib"], "unchanged": bool((before == lab.weights(algorithm)).all())}


def resume_tuner(folder):
    from ray import tune

    from safe_rllib.demo.toy import RAY

    import lab

    trainable = {"trainable": lab.algorithm_class("PPO")} if RAY >= (2, 3) else {}
    [result] = tune.Tuner.restore(folder, restart_errored=True, **trainable).fit()
    return result.metrics["safe_rllib"]


def use_cluster():
    from ray import tune

    import safe_rllib

    import lab

    def config(node):
        return lab.config(stack=lab.STACKS[-1], env="CartPole-v1", workers=1, worker_resources={node: 1})

    def look_inside(_):
        import safe_rllib

        return ray._private.worker.global_worker.current_node_id.hex(), safe_rllib.status()[
            "stats_merge"
        ].state

    safe_rllib.safe_config()
    algorithm = lab.algorithm_class("PPO")(config("equipped"))
    [worker] = lab.releases.remote_workers(algorithm)
    node, state = ray.get(worker.apply.remote(look_inside))
    [resources] = [entry["Resources"] for entry in ray.nodes() if entry["NodeID"] == node]
    report = {"equipped": {"is_on_another_node": "equipped" in resources, "stats_merge": state}}
    report["equipped"]["skipped_updates"] = lab.skipped(algorithm.train())
    algorithm.stop()

    try:
        lab.algorithm_class("PPO")(config("bare"))
    except safe_rllib.SafeRLlibError as error:
        report["worker"] = str(error)

    trainable = tune.with_resources(
        lambda _: {"score": 1}, tune.PlacementGroupFactory([{"CPU": 1, "bare": 1}])
    )
    [trial] = tune.run(trainable, raise_on_failed_trial=False, verbose=0).trials
    report["trial"] = Path(trial.error_file).read_text()
    return report


if __name__ == "__main__":
    address, name, *arguments = sys.argv[1:]
    ray.init(address=address, log_to_driver=False)
    print("\n" + json.dumps(globals()[name](*arguments)))
