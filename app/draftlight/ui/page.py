"""Gradio frames the page and gives it a theme. The page's own scripts reach the app through routes/."""

import hashlib
import re
from html import escape
from typing import Any

import gradio as gr
from markdown_it import MarkdownIt

from draftlight_assets import FOLDER, read

from .controls import controls

STYLES = (
    *("colours", "page", "reply", "markup", "turn"),
    *("files", "inspector", "settings", "sidebar", "lab", "models", "api"),
)


def edition() -> str:
    """Names this version of the page. After a restart, a page of another version must reload."""
    files = sorted(path for kind in ("html", "scripts", "styles") for path in (FOLDER / kind).rglob("*.*"))
    return hashlib.sha256(
        b"".join([gr.__version__.encode(), *(path.read_bytes() for path in files)])
    ).hexdigest()


def scripts_route() -> str:
    """It has the edition in it, so that no browser runs a cached script of another."""
    return f"/ui/scripts/{edition()[:16]}"


def appearance() -> dict[str, Any]:
    """Gives the arguments for `mount_gradio_app`. The fonts are the system's, so none is fetched."""
    theme = gr.themes.Base(
        primary_hue="teal",
        neutral_hue="zinc",
        font=[gr.themes.Font(name) for name in ("Inter", "system-ui", "Segoe UI", "sans-serif")],
        font_mono=[gr.themes.Font(name) for name in ("ui-monospace", "Consolas", "monospace")],
    ).set(body_background_fill="#fcfcfb", body_background_fill_dark="#17181b")
    return {"theme": theme, "css": "".join(read(f"styles/{name}.css") for name in STYLES)}


class Frame(gr.Blocks):
    def run_startup_events(self) -> None:
        """The page sends Gradio no events, so its queue, which wakes 1,000 times a second, is not started."""


def frame() -> gr.Blocks:
    """The markup is our own alone. Gradio evaluates it as a template, so chat text must never enter it."""
    prompts = read("prompts/examples.txt").splitlines()
    made = controls() | {
        "examples": "".join(
            f'<button type="button" class="dl-example">{escape(p)}</button>' for p in prompts
        ),
        "how": MarkdownIt("js-default").render(read("html/how_it_works.md").partition("\n")[2]),
    }

    def filled(html: str) -> str:
        """A comment names a part that is made here, or a file."""
        return re.sub(
            r"<!--([\w.]+)-->", lambda name: made.get(name[1]) or filled(read(f"html/{name[1]}")), html
        )

    with Frame(title="Draftlight", fill_width=True, analytics_enabled=False) as blocks:
        script = f"import('{scripts_route()}/main.js')"
        html = filled("<!--page.html-->").replace("\\", "&#92;")  # the template would take it for an escape
        gr.HTML(html_template=html, apply_default_css=False, js_on_load=script)
    return blocks  # type: ignore[no-any-return]
