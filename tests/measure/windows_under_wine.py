"""This tries the Windows path under Wine: the launcher, the kernels, replies, a saved chat and Triton.

python -m tests.measure.windows_under_wine FOLDER [GGUF_FILE ...]

It needs Debian's wine and wine64, micromamba, Chromium and ziglang. FOLDER gets a Windows Python from
conda-forge and about 3 GB of packages, and a second run there reuses them. Wine is not Windows: it has no
limit on the length of a path, does not charge a mapping against memory, and has no card.

Wine 8 cannot run zig 0.16, which locks its cache through a form of NtLockFile that Wine lacks. Where zig
fails so, the kernels are built for Windows by Linux's zig, and the result says that.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from draftlight_launcher.install import TRITON_FOR_WINDOWS
from draftlight_models.kernels.cpu import build
from draftlight_models.kernels.cpu.variants import usable_variants
from tests.support.browser import ask, chromium
from tests.support.gguf_files import add_to_ollama, write_gguf
from tests.support.processes import LAYERS, ROOT, run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France? Describe it."
GREEDY = ("--temperature", "0", "--max-tokens", "24")
# It has spaces and an accent, and is too long for torch's files to fit under it.
CHECKOUT = "users/Zoë Example/OneDrive - Example Company/Documents/projects/draftlight-main"
SNAPSHOT = "users/*/.cache/huggingface/hub/*135M-Instruct/snapshots/*"
CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
# Wine would offer to download the first two. Its own C runtime lacks functions that Microsoft's has.
OVERRIDES = "mscoree,mshtml=;ucrtbase=native,builtin"
# Libraries written in Rust take their random numbers from a function that Wine 8 lacks.
PROCESS_PRNG = """
__declspec(dllimport) unsigned char SystemFunction036(void *buffer, unsigned size);
__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long size) {
    return SystemFunction036(buffer, (unsigned)size);
}
int _DllMainCRTStartup(void *library, unsigned reason, void *reserved) { return 1; }
"""
ZIG_FOR_WINDOWS = [*build.ZIG, "-target", "x86_64-windows-gnu", *build.WITHOUT_LIBC]
# It stands in for a compiler, and hands over the library that Linux built for the variant asked for.
COPY_LIBRARY = """
import os, pathlib, shutil, sys
variant = os.environ.get("DRAFTLIGHT_KERNELS") or sys.argv[1]
shutil.copy(pathlib.Path(__file__).with_name(f"{variant}.dll"), sys.argv[-1])
"""
# It prints how many times the weights' file is mapped while five of its tensors are held.
COUNT_MAPPINGS = """
import ctypes, pathlib, sys
from draftlight_models.weights import checkpoint
checkpoint.MAPPINGS_COST_MEMORY &= sys.argv[2] == "as it is"
weights = checkpoint.Checkpoint(pathlib.Path(sys.argv[1]))
held = [weights.read(f"model.layers.{layer}.mlp.up_proj.weight", 1536, 576) for layer in range(5)]
name = ctypes.create_unicode_buffer(1024)
mapped_file = ctypes.windll.psapi.GetMappedFileNameW
print(sum(bool(mapped_file(ctypes.c_void_p(-1), ctypes.c_void_p(t.data_ptr()), name, 1024)) for t in held))
"""
# Triton needs a card only to run a kernel. It also builds a Python module in C, with a compiler of its own.
COMPILE_WITH_TRITON = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.build import compile_module_from_src

@triton.jit
def square(matrix):
    places = matrix + 32 * tl.arange(0, 32)[:, None] + tl.arange(0, 32)[None, :]
    tl.store(places, tl.dot(tl.load(places), tl.load(places)).to(tl.float16))

source = triton.compiler.ASTSource(square, {"matrix": "*fp16"})
kernel = triton.compile(source, target=GPUTarget("cuda", 89, 32))
assert kernel.asm["cubin"] and "mma" in kernel.asm["ptx"]
module = '''#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "trial", "built", -1};
PyMODINIT_FUNC PyInit_trial(void) { return PyModule_Create(&module); }'''
assert compile_module_from_src(module, "trial").__doc__ == "built"
print(triton.__version__)
"""


def windows_path(path: Path | str) -> str:
    return "Z:" + str(path).replace("/", "\\")


class Wine:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.drive = folder / "prefix" / "drive_c"
        self.checkout = self.drive / CHECKOUT
        self.python = windows_path(folder / "python" / "python.exe")
        hidden = ("PYTHONPATH", "CC", "DRAFTLIGHT_HOME", "HF_HOME", "SSL_CERT_DIR", "PIP_FIND_LINKS")
        self.variables = {name: value for name, value in os.environ.items() if name not in hidden}
        self.variables |= {n: windows_path(os.environ[n]) for n in CERTIFICATE_VARIABLES if n in os.environ}
        self.variables |= {
            "WINEPREFIX": str(folder / "prefix"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": OVERRIDES,
            "LC_ALL": "C.UTF-8",
            "KMP_AFFINITY": "disabled",  # torch's OpenMP would call a function that Wine 8 lacks
            "HF_HUB_ETAG_TIMEOUT": "60",
            "PIP_COMPILE": "false",  # each file is slow under Wine, and most are never imported
        }

    def start(self, *command: str, **variables: str) -> "subprocess.Popen[str]":
        return subprocess.Popen(
            ["wine", *command],
            cwd=self.checkout if self.checkout.exists() else self.folder,
            env=self.variables | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="cp1252",
            errors="replace",
        )

    def run(self, *command: str, status: int = 0, **variables: str) -> tuple[str, str]:
        process = self.start(*command, **variables)
        output, errors = process.communicate()
        print(errors, end="", file=sys.stderr, flush=True)
        assert process.returncode == status, f"{command} ended with {process.returncode}"
        return output, errors

    def launch(self, *arguments: str, status: int = 0, **variables: str) -> tuple[str, str]:
        return self.run(self.python, "launch.py", *arguments, status=status, **variables)

    def kill(self) -> None:
        """Ends the programs of this prefix, and no others."""
        for flag in ("--kill", "--wait"):
            subprocess.run(["wineserver", flag], env=self.variables, check=False)

    def only(self, pattern: str) -> Path:
        (path,) = self.drive.glob(pattern)
        return path


def prepare(wine: Wine) -> None:
    if not (wine.folder / "python").exists():
        create = ["micromamba", "create", "-qy", "-r", wine.folder / "mamba", "-p", wine.folder / "python"]
        source = ["--platform", "win-64", "--override-channels", "-c", "conda-forge"]
        subprocess.run([*create, *source, "python=3.11", "vc14_runtime"], check=True)
    if not wine.drive.exists():
        wine.run("wineboot", "--init")
        wine.run("winecfg", "-v", "win10")
    for layer in LAYERS:
        shutil.rmtree(wine.checkout / layer, ignore_errors=True)
        shutil.copytree(ROOT / layer, wine.checkout / layer, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("launch.py", "pyproject.toml", "constraints.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, wine.checkout)
    for kept in ("Local", "Roaming"):  # the kernels, packed weights and chats of an earlier run
        for folder in wine.drive.glob(f"users/*/AppData/{kept}/draftlight"):
            shutil.rmtree(folder)


def set_up(wine: Wine) -> str:
    """Runs the launcher without the Visual C++ runtime and then with it, and gives the installed Python."""
    _, errors = wine.launch("setup", status=1, WINEDLLOVERRIDES=f"{OVERRIDES};msvcp140=")
    assert "Visual C++ runtime" in errors and "Installing" not in errors
    output, errors = wine.launch("--version")
    assert re.fullmatch(r"[\d.]+\n", output) and len(errors.splitlines()) < 10
    assert not (wine.checkout / ".venv").exists()
    return windows_path(wine.only("users/*/.draftlight/*/Scripts/python.exe"))


def add_process_prng(wine: Wine) -> None:
    library = wine.drive / "windows" / "system32" / "bcryptprimitives.dll"
    if not library.exists():
        source = wine.folder / "process_prng.c"
        source.write_text(PROCESS_PRNG)
        subprocess.run([*ZIG_FOR_WINDOWS, "-O2", "-shared", "-ladvapi32", source, "-o", library], check=True)


def reply(wine: Wine, model: str, *flags: str, **variables: str) -> tuple[str, str]:
    """Gives the text of a reply, and what was said while it loaded."""
    arguments = ["generate", QUESTION, "--model", model, *GREEDY, "--json", *flags]
    output, errors = wine.launch(*arguments, **variables)
    return json.loads(output)["text"], errors


def reply_on_linux(model: Path, **variables: str) -> str:
    result = run("generate", QUESTION, "--model", model, *GREEDY, "--json", "-k", "0", **variables)
    assert result.returncode == 0, result.stderr
    return str(json.loads(result.stdout)["text"])


def zig_runs(wine: Wine) -> bool:
    """Asks for a first reply. Without kernels it must still come, in float32 and with the reason."""
    text, errors = reply(wine, MODEL, "-k", "0")
    assert "Paris" in text
    if "float32" not in errors:
        return True
    assert "Zoë" in errors and "CacheCheckFailed" in errors, "zig failed in a way that is not Wine's"
    return False


def build_on_linux(wine: Wine) -> None:
    folder = wine.folder / "built on Linux"
    folder.mkdir(exist_ok=True)
    for variant in usable_variants():
        flags = [*build.WINDOWS_LIBRARIES, *build.FLAGS, *build.WARNINGS, *build.VARIANT_FLAGS[variant]]
        library = folder / f"{variant}.dll"
        subprocess.run([*ZIG_FOR_WINDOWS, *flags, *build.source_arguments(), "-o", library], check=True)
    script = folder / "copy_library.py"
    script.write_text(COPY_LIBRARY)
    wine.variables["CC"] = subprocess.list2cmdline([wine.python, windows_path(script), usable_variants()[0]])


def replies_by_variant(wine: Wine) -> dict[str, str]:
    """Each variant that this CPU can run must write what it writes on Linux."""
    replies = {}
    for variant in usable_variants():
        text, errors = reply(wine, MODEL, "-k", "0", DRAFTLIGHT_KERNELS=variant)
        assert "Paris" in text and f"{variant} kernels" in errors.lower()
        assert wine.only(f"users/*/AppData/Local/draftlight/kernels/{variant}-*.dll")
        assert text == reply_on_linux(wine.only(SNAPSHOT), DRAFTLIGHT_KERNELS=variant), variant
        replies[variant] = text
    assert wine.only("users/*/AppData/Local/draftlight/weights/*.packed")
    drafted, _ = reply(wine, MODEL, "-k", "4", "--drafter", "lookup")
    assert drafted == replies[usable_variants()[0]], "speculation must give the same text"
    return replies


def replies_from_gguf(wine: Wine, given: list[Path]) -> dict[str, str]:
    """Runs the given files by their paths, and a file written from the model by its name in Ollama."""
    written = write_gguf(wine.only(SNAPSHOT), wine.folder / "Q8_0.gguf", "Q8_0")
    store = wine.only("users/*/.draftlight").with_name(".ollama") / "models"
    add_to_ollama(store, "library/smollm2/135m", model=written.read_bytes())
    names = {written: "ollama:smollm2:135m"} | {path: windows_path(path) for path in given}
    replies = {}
    for path, name in names.items():
        replies[path.name], errors = reply(wine, name, "-k", "4", "--drafter", "lookup")
        assert f"{usable_variants()[0]} kernels" in errors.lower()
        assert replies[path.name] == reply_on_linux(path), name
    return replies


def mappings_held(wine: Wine, python: str) -> dict[str, int]:
    folder = windows_path(wine.only(SNAPSHOT))
    ways = ("as it is", "mapped")
    counts = {way: int(wine.run(python, "-c", COUNT_MAPPINGS, folder, way)[0]) for way in ways}
    assert counts == {"as it is": 0, "mapped": 5}, counts
    return counts


@contextmanager
def running_app(wine: Wine) -> Iterator[str]:
    """Gives the link to the app's page, and kills the app at the end."""
    flags = ["--no-browser", "--port", "0", "--model", MODEL, *GREEDY]
    process = wine.start(wine.python, "launch.py", *flags)
    try:
        assert process.stderr
        for line in process.stderr:
            print(line, end="", file=sys.stderr, flush=True)
            if line.startswith("Ready at"):
                yield line.split()[-3]
                return
        raise AssertionError("the app ended before it was ready")
    finally:
        wine.kill()
        print(process.communicate()[1], end="", file=sys.stderr)


def chat_and_restart(wine: Wine) -> None:
    with chromium() as browser:
        with running_app(wine) as address:
            page = browser.new_page()
            page.goto(address)
            page.locator("#model b").wait_for()
            ask(page, f"{QUESTION} Łódź 月", 1)
            shown = page.locator("article [data-origin]").all_inner_texts()
            assert shown
            _, errors = wine.launch("--no-browser")
            assert f"running already, at {address}" in errors
            page.close()
        with running_app(wine) as address:
            page = browser.new_page()
            page.goto(address)
            page.locator("#chat-list li").get_by_text("capital of France").first.click()
            expect(page.locator("article")).to_contain_text("Łódź 月")
            assert page.locator("article [data-origin]").all_inner_texts() == shown
    assert wine.only("users/*/AppData/Roaming/draftlight/chats.sqlite")


def compile_with_triton(wine: Wine, python: str) -> str:
    """The launcher adds Triton only where there is a card, so this asks pip for the same package."""
    wine.variables.pop("CC", None)  # Triton would take the stand-in for its own compiler
    wine.run(python, "-m", "pip", "install", "--quiet", TRITON_FOR_WINDOWS)
    script = wine.folder / "compile_with_triton.py"  # Triton reads a kernel's source from its file
    script.write_text(COMPILE_WITH_TRITON)
    return wine.run(python, windows_path(script), TRITON_ALWAYS_COMPILE="1")[0].strip()


def main(folder: Path, *gguf_files: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["DRAFTLIGHT_HOME"] = str(folder / "linux")  # for the replies that Wine's are compared with
    wine = Wine(folder)
    try:
        prepare(wine)
        add_process_prng(wine)
        python = set_up(wine)
        if not (is_built_under_wine := zig_runs(wine)):
            build_on_linux(wine)
        replies = replies_by_variant(wine) | replies_from_gguf(wine, list(gguf_files))
        mappings = mappings_held(wine, python)
        chat_and_restart(wine)
        triton = compile_with_triton(wine, python)
    finally:
        wine.kill()
    result = {
        "kernels_built_under_wine": is_built_under_wine,
        "replies": replies,
        "mappings_for_five_tensors": mappings,
        "triton": triton,
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
