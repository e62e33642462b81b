"""Examines the installed packages. RLlib is imported in another process, since that may be what fails."""

import json
import os
import subprocess
import sys
from typing import Dict, Iterator, Optional, Tuple

from packaging.requirements import Requirement
from packaging.version import Version

from safe_rllib.doctor.report import Problem, Report

if sys.version_info >= (3, 8):
    from importlib import metadata
else:
    import importlib_metadata as metadata  # click brings it.

Versions = Dict[str, Optional[Version]]

_SHOWN = ("ray", "gym", "gymnasium", "numpy", "torch", "tensorflow", "keras", "tf-keras", "wrapt")
_BUILDS = {"tensorflow": ("tensorflow-cpu", "tensorflow-gpu", "tensorflow-macos", "tf-nightly")}
# RLlib breaks when these are not what it asks for. Its other requirements it rarely notices.
_PINS_THAT_MATTER = ("gym", "gymnasium", "numpy", "protobuf", "dm-tree")
_SECONDS_TO_IMPORT = 300
_PROBE = """
import json, safe_rllib
safe_rllib.safe_config()
print("\\n" + json.dumps(safe_rllib.status()))
"""


def examine() -> Report:
    versions = {name: _version(name) for name in (*_SHOWN, "pillow", "pydantic")}
    shims, failure = _probe()
    problems = [*_unmet_pins(), *broken_combinations(versions)]
    if failure:
        remedy = "Mend the problems above first." if problems else 'Reinstall it: pip install "ray[rllib]"'
        problems.append(Problem(f"RLlib cannot be imported and guarded: {failure}", remedy))
    problems += [
        Problem(f"The shim {name} does not fit this Ray: {reason}", "pip install --upgrade safe_rllib")
        for name, (state, reason) in shims.items()
        if state == "failed"
    ]
    packages = {name: str(versions[name] or "not installed") for name in _SHOWN}
    return Report({"packages": packages, "shims": {name: own[0] for name, own in shims.items()}}, problems)


def broken_combinations(versions: Versions) -> Iterator[Problem]:
    def is_from(name: str, first: str) -> bool:
        version = versions.get(name)
        return version is not None and version >= Version(first)

    if not (versions.get("torch") or versions.get("tensorflow")):
        yield Problem("Neither torch nor TensorFlow is installed.", "pip install torch")
    if versions.get("ray") and not is_from("ray", "2.3") and is_from("numpy", "1.24"):
        yield Problem("Ray before 2.3 uses aliases that numpy 1.24 has removed.", 'pip install "numpy<1.24"')
    if versions.get("tensorflow") and not is_from("tensorflow", "2.23") and is_from("numpy", "2.6"):
        yield Problem("TensorFlow up to 2.22 cannot be imported with numpy 2.6.", 'pip install "numpy<2.6"')
    uses_keras_2 = versions.get("tf-keras") and os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in (
        "1",
        "true",
    )
    if is_from("tensorflow", "2.16") and not uses_keras_2 and not versions.get("torch"):
        minor = ".".join(str(versions["tensorflow"]).split(".")[:2])
        yield Problem(
            "RLlib's TensorFlow code needs Keras 2, and this TensorFlow uses Keras 3.",
            f"pip install 'tf-keras=={minor}.*' && export TF_USE_LEGACY_KERAS=1",
        )
    if is_from("ray", "2.51") and not is_from("ray", "2.52") and not versions.get("pydantic"):
        yield Problem("Ray 2.51 needs pydantic, which ray[rllib] leaves out.", "pip install pydantic")
    if is_from("ray", "2.61") and not versions.get("pillow"):
        yield Problem('Tuner("PPO") needs pillow, which ray[rllib] leaves out.', "pip install pillow")


def _version(name: str) -> Optional[Version]:
    for build in (name, *_BUILDS.get(name, ())):
        for distribution in metadata.distributions(name=build):
            return Version(distribution.version)
    return None


def _unmet_pins() -> Iterator[Problem]:
    for requirement in map(Requirement, (_version("ray") and metadata.requires("ray")) or ()):
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": "rllib"})
        if applies and requirement.name.lower().replace("_", "-") in _PINS_THAT_MATTER:
            version, wanted = _version(requirement.name), f"{requirement.name}{requirement.specifier}"
            if version is None or not requirement.specifier.contains(version, prereleases=True):
                found = version or "none"
                yield Problem(f"This Ray needs {wanted}, but has {found}.", f'pip install "{wanted}"')


def _probe() -> Tuple[Dict[str, Tuple[str, str]], str]:
    """Each shim's status, or else why there is none."""
    command = [sys.executable, "-c", _PROBE]
    try:
        finished = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_TO_IMPORT)
    except subprocess.TimeoutExpired:
        return {}, f"the import took more than {_SECONDS_TO_IMPORT} s"
    if finished.returncode:
        return {}, (finished.stderr.strip().splitlines() or [f"exit code {finished.returncode}"])[-1]
    return json.loads(finished.stdout.splitlines()[-1]), ""
