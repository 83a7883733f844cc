"""Building the C kernels, and recovering from a library that cannot be used."""

import shutil
import sys

import pytest

from draftlight_models.kernels.cpu import build
from draftlight_models.kernels.cpu.variants import usable_variants

TINY_SOURCE = "int answer(void) { return 42; }"


@pytest.fixture
def libraries(tmp_path, monkeypatch):
    """Gives a cache folder of the test's own, and sources that build at once."""
    monkeypatch.setenv("DRAFTLIGHT_HOME", str(tmp_path))
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    (tmp_path / "tiny.c").write_text(TINY_SOURCE)
    return tmp_path / "cache" / "kernels"


@pytest.mark.parametrize("variant", usable_variants())
def test_the_first_compiler_builds_without_a_warning(variant, monkeypatch):
    """A second compiler is ruled out, since it might let a fault in the C pass."""
    first = build.compilers()[:1]
    monkeypatch.setattr(build, "compilers", lambda: first)
    monkeypatch.setattr(build, "WARNINGS", [*build.WARNINGS, "-Werror"])
    assert build.load_library(variant).pool_bytes() > 0


def test_a_broken_compiler_gives_way_to_the_next_and_the_library_is_kept(libraries, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert build.load_library("portable").answer() == 42
    monkeypatch.setattr(build, "compilers", list)
    assert build.load_library("portable").answer() == 42
    assert len(list(libraries.iterdir())) == 1


@pytest.mark.parametrize("kept", [0, 0.1, 0.5])
def test_a_library_that_is_cut_short_is_built_again(libraries, tmp_path, monkeypatch, kept):
    build.load_library("portable")
    # The cut is made in a copy, since this process has the first one mapped.
    copied = shutil.copytree(libraries, tmp_path / "other" / "cache" / "kernels")
    monkeypatch.setenv("DRAFTLIGHT_HOME", str(tmp_path / "other"))
    (path,) = copied.iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[: int(len(whole) * kept)])
    assert build.load_library("portable").answer() == 42
    assert [len(each.read_bytes()) for each in copied.iterdir()] == [len(whole)]


def test_a_library_that_cannot_be_loaded_gives_the_reason_and_is_not_kept(libraries, monkeypatch):
    writes_junk = [sys.executable, "-c", "import sys; open(sys.argv[-1], 'w').write('junk' * 99)"]
    working = build.compilers()
    monkeypatch.setattr(build, "compilers", lambda: [writes_junk])
    with pytest.raises(build.KernelBuildError, match="its library cannot be loaded: invalid ELF header"):
        build.load_library("portable")
    assert list(libraries.iterdir()) == []
    monkeypatch.setattr(build, "compilers", lambda: [writes_junk, *working])
    assert build.load_library("portable").answer() == 42
