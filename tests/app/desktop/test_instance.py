import os
import subprocess
import sys
import threading

import pytest

from draftlight.desktop import instance
from draftlight.desktop.instance import Claim, claim
from draftlight_models.errors import DraftlightError

HOLDER = """
import pathlib, sys
from draftlight.desktop.instance import claim
held = claim(pathlib.Path(sys.argv[1]))
held.announce("first")
print(flush=True)
sys.stdin.read()
"""


def test_a_kill_frees_the_claim_and_its_address_is_forgotten(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, tmp_path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    ) as holder:
        holder.stdout.readline()
        assert claim(tmp_path) == "first"
        holder.kill()
    held = claim(tmp_path)
    threading.Timer(0.2, held.announce, ["second"]).start()
    assert claim(tmp_path) == "second"


def test_a_launch_that_waits_takes_over_from_one_that_gives_up(tmp_path):
    held = claim(tmp_path / "new")
    threading.Timer(0.2, held.release).start()
    assert isinstance(claim(tmp_path / "new"), Claim)


def test_a_silent_holder_and_an_unusable_folder_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(instance, "ANNOUNCEMENT_WAIT_S", 0.1)
    held = claim(tmp_path)
    with pytest.raises(DraftlightError, match="no address yet"):
        claim(tmp_path)
    held.release()
    (tmp_path / "file").touch()
    with pytest.raises(DraftlightError, match="Cannot use the folder"):
        claim(tmp_path / "file")
