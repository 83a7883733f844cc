"""Prints 20 related prompts for `in_turns`: four edits to each of five functions of this project."""

import inspect
import json

from draftlight import figures, settings
from draftlight_backend.planning import costs

FUNCTIONS = [
    costs.stop_chances,
    settings.read_k,
    figures.token_json,
    costs.verify_curve,
    figures.describe_engine,
]
EDITS = {
    "docstring": "Give this function a docstring with Args and Returns.",
    "logging": "Make this function log its arguments and its result.",
    "checks": "Make this function check its arguments, and raise ValueError for bad ones.",
    "tests": "Write pytest tests for this function.",
}

if __name__ == "__main__":
    for function in FUNCTIONS:
        for category, edit in EDITS.items():
            prompt = f"{edit}\n\n```python\n{inspect.getsource(function)}```"
            print(json.dumps({"category": category, "turns": [prompt]}))
