"""With this folder on PYTHONPATH, a process finds no safe_rllib, as if it were not installed."""

import sys


class Absent:
    @staticmethod
    def find_spec(name, *_):
        if name == "safe_rllib":
            raise ModuleNotFoundError("No module named 'safe_rllib'", name=name)


sys.meta_path.insert(0, Absent)
