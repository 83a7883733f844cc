"""This lays out the page. Gradio only draws it: its scripts reach the app through the routes in routes/."""

import hashlib
from html import escape
from typing import Any

import gradio as gr
from markdown_it import MarkdownIt

from draftlight_assets import FOLDER, read

from .controls import Controls
from .preferences import Preferences

STYLES = (
    *("colours", "page", "reply", "markup", "turn"),
    *("files", "inspector", "presets", "sidebar", "lab", "models"),
)
SCRIPTS = (
    *("page", "problems", "requests", "connection", "transcript", "controls", "settings", "visits"),
    *(
        "composer",
        "files",
        "messages",
        "inspector",
        "steering",
        "panels",
        "sidebar",
        "deleting",
        "exchange",
        "search",
    ),
    *("presets", "lab", "resting"),
)
MODELS_SCRIPTS = ("parts", "activity", "settings", "lists", "other", "panel")


def edition() -> str:
    """Names this version of the page. After a restart, a page of another version must reload."""
    files = sorted(path for kind in ("html", "scripts", "styles") for path in (FOLDER / kind).rglob("*.*"))
    return hashlib.sha256(
        b"".join([gr.__version__.encode(), *(path.read_bytes() for path in files)])
    ).hexdigest()


def appearance() -> dict[str, Any]:
    """Gives the arguments for `mount_gradio_app`. The fonts are the system's, so none is fetched."""
    theme = gr.themes.Base(
        primary_hue="teal",
        neutral_hue="zinc",
        font=[gr.themes.Font(name) for name in ("Inter", "system-ui", "Segoe UI", "sans-serif")],
        font_mono=[gr.themes.Font(name) for name in ("ui-monospace", "Consolas", "monospace")],
    ).set(
        body_text_color_subdued="#63666c", body_background_fill="#fcfcfb", body_background_fill_dark="#17181b"
    )
    return {"theme": theme, "css": "".join(read(f"styles/{name}.css") for name in STYLES)}


def _fixed_html(html: str, elem_id: str, script: str | None = None) -> gr.HTML:
    """Use this for our own markup only. Gradio evaluates a template, so chat text must never enter one."""
    return gr.HTML(html_template=html, apply_default_css=False, js_on_load=script, elem_id=elem_id)


class UnqueuedBlocks(gr.Blocks):
    """The page sends Gradio no events. Its queue would still look for some 1,000 times a second."""

    def run_startup_events(self) -> None:
        super().run_startup_events()  # type: ignore[no-untyped-call]
        self._queue.close()


class Page:
    def __init__(self, preferences: Preferences) -> None:
        self._controls = Controls(preferences)
        with UnqueuedBlocks(title="Draftlight", fill_width=True, analytics_enabled=False) as self.blocks:
            self._controls.lay_out_panel()
            with gr.Column(elem_id="app"):
                self._lay_out_chat()
                self._lay_out_composer()
                how = MarkdownIt("js-default").render(read("html/how_it_works.md").partition("\n")[2])
                _fixed_html(read("html/overlays.html").replace("<!--how-->", how), elem_id="overlays")

    def _lay_out_chat(self) -> None:
        with gr.Row(elem_id="top"):
            _fixed_html(
                read("html/header.html").replace("<!--icon-->", read("html/icon.svg")), elem_id="brand"
            )
            gr.Button("New chat", elem_id="new-chat", size="sm", scale=0, min_width=0)
            models_script = "".join(read(f"scripts/models/{name}.js") for name in MODELS_SCRIPTS)
            _fixed_html(read("html/models.html"), elem_id="models", script=models_script)
            _fixed_html(read("html/tools.html"), elem_id="tools")
        prompts = read("prompts/examples.txt").splitlines()
        examples = "".join(f'<button type="button" class="dl-example">{escape(p)}</button>' for p in prompts)
        _fixed_html(
            read("html/transcript.html").replace("<!--examples-->", examples),
            script="".join(read(f"scripts/{name}.js") for name in SCRIPTS),
            elem_id="transcript",
        )

    def _lay_out_composer(self) -> None:
        with gr.Column(elem_id="dock"):
            _fixed_html(read("html/alerts.html"), elem_id="alerts")
            with gr.Column(elem_id="composer"):
                with gr.Row(elem_id="entry"):
                    _fixed_html(read("html/attach.html"), elem_id="attaching")
                    gr.Textbox(
                        label="Message",
                        show_label=False,
                        placeholder="Write a message",
                        max_lines=8,
                        autofocus=True,
                        interactive=True,
                        container=False,
                        elem_id="message",
                    )
                    gr.Button("Send", variant="primary", elem_id="send", scale=0, min_width=0)
                    gr.Button("Stop", elem_id="stop", scale=0, min_width=0)
                with gr.Row(elem_id="steering"):
                    self._controls.lay_out_steering()
                    _fixed_html(read("html/explore.html"), elem_id="explore")
            _fixed_html(
                read("html/footnotes.html").replace("<!--legend-->", read("html/legend.html")),
                elem_id="legend",
            )
