"""The shape bench gives each drafter's cost beside its target's."""

import json

from draftlight.cli import main
from draftlight_models.config.drafters import mismatch
from draftlight_models.config.shapes import SHAPES, drafter_shapes


def test_every_kind_is_timed_in_the_real_loop(capsys):
    assert main(["bench", "--random-weights", "tiny", "--device=cpu", "--context=600", "--json"]) == 0
    drafters = json.loads(capsys.readouterr().out)["drafters"]
    assert [each["name"] for each in drafters] == ["model", "mtp", "assistant", "dflash", "dspark"]
    assert all(each["first_token_ms"] > 0 and each["round"]["k"] == 4 for each in drafters)


def test_each_shapes_drafters_suit_it():
    suited = [not mismatch(drafter, SHAPES[name][0]) for name in SHAPES for drafter in drafter_shapes(name)]
    assert len(suited) == 13 and all(suited)
