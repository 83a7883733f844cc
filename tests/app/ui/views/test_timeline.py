from draftlight.chats.records import RoundRecord, Turn
from draftlight.ui.views.timeline import Timeline


def test_a_split_models_round_is_divided_between_the_gpu_and_the_cpu():
    whole = RoundRecord("model", 3, 2, 0.004, 0.05)
    (bars,) = Timeline(Turn("?", rounds=[whole._replace(host_s=0.04), whole])).pieces()["timeline"]
    assert (
        "verify 50.0 ms (GPU 10.0, CPU 40.0)" in bars
        and bars.count("--host:40.000") == bars.count("CPU") == 1
    )
