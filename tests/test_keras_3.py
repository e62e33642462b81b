"""TensorFlow 2.16 and later, with Keras 3 and with the way out that the error names."""

import os
import re
import subprocess
import sys

import pytest

from safe_rllib import SafeRLlibError, safe_config
from safe_rllib.core import frameworks

import lab

pytestmark = pytest.mark.skipif(not frameworks.is_loaded("Keras 3"), reason="needs TensorFlow with Keras 3")


@lab.proves("keras_3", on="tf2")
def test_stock_blames_an_argument(build):
    with pytest.raises(ValueError, match=r"learning_rate|`units`"):
        build(lab.config())


@pytest.mark.parametrize(
    "workers",
    [pytest.param(0, marks=lab.proves("keras_3", on="tf2")), pytest.param(1, marks=pytest.mark.slow)],
)
def test_build_names_the_cause_and_the_command(build, workers):
    minor = re.match(r"\d+\.\d+", frameworks.tensorflow().__version__)[0]
    with pytest.raises(SafeRLlibError, match=rf"(?s)Keras 3.*'tf-keras=={minor}\.\*'.*TF_USE_LEGACY_KERAS=1"):
        build(safe_config(lab.config(workers=workers)))


@pytest.mark.slow
def test_the_variable_makes_it_work():
    pytest.importorskip("tf_keras")
    tests = ["tests/test_keras_predict.py", "tests/test_tf_models.py", "-k", "bit_for_bit or plain_object"]
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--framework=tf2", *tests]
    output = subprocess.check_output(command, env={**os.environ, "TF_USE_LEGACY_KERAS": "1"}, text=True)
    assert "4 passed" in output
