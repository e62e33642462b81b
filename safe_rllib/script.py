"""Runs a script as Python would, and switches the guards on when it imports Ray.

Until then, the script may still set environment variables that Ray, torch or TensorFlow read on import.
"""

import os
import runpy
import sys

import wrapt

from safe_rllib import safe_config

if __name__ == "__main__":
    del sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    wrapt.register_post_import_hook(lambda ray: safe_config(), "ray")
    runpy.run_path(sys.argv[0], run_name="__main__")
