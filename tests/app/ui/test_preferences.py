"""Which of a flag, a saved setting and a default a tab starts with."""

from contextlib import closing

import pytest

from draftlight.chats.storage.keeper import Keeper
from draftlight.settings import ReplySettings
from draftlight.ui.preferences import Preferences, TabSettings
from draftlight.ui.presets import Preset


@pytest.mark.parametrize(
    ("saved", "flags", "tree"),
    [
        ({}, {}, True),
        ({"tree": False}, {}, False),
        ({}, {"tree": False}, False),
        ({"tree": False}, {"tree": True}, True),
    ],
)
def test_a_flag_overrides_what_was_saved_without_replacing_it(saved, flags, tree):
    with closing(Keeper(None)) as keeper:
        keeper.store.save_settings(saved)
        settings = TabSettings(Preferences(keeper, ReplySettings(), flags))
        settings.change("k", "5")
        keeper.flush()
        assert settings.speculation().tree is tree
        assert keeper.settings() == saved | {"k": 5}


def test_a_bad_value_that_the_first_release_saved_gives_way_to_the_default():
    with closing(Keeper(None)) as keeper:
        keeper.store.save_settings({"k": 99, "threshold": 50, "seed": "abc", "max_tokens": "1,000"})
        assert Preferences(keeper, ReplySettings(), {}).chosen == {"max_tokens": ("1000", 1000)}


def test_the_default_preset_outlives_the_app_and_gives_way_to_flags():
    with closing(Keeper(None)) as keeper:
        presets = Preferences(keeper, ReplySettings(), {}).presets
        presets.set_default(presets.save(" Poet ", Preset("Rhyme.", {"top_k": 5})))
        assert presets.save("POET", Preset("Rhyme!", {"top_k": 9, "top_p": 0.5, "min_p": "bad"})) == "Poet"
        keeper.flush()
        preferences = Preferences(keeper, ReplySettings({"top_p": 0.25}), {})
        record = preferences.new_record()
        settings = TabSettings(preferences).reply(record.system, record.preset)
        assert (settings.system, settings.sampling) == ("Rhyme!", {"top_k": 9, "top_p": 0.25, "seed": None})
        assert Preferences(keeper, ReplySettings(system="Hush."), {}).new_record().system == "Hush."
