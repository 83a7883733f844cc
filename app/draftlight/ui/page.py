"""The page's layout, and what its controls do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from html import escape
from typing import Any

import gradio as gr

from draftlight_assets import read
from draftlight_backend.events import EngineInfo
from draftlight_backend.requests import MAX_K, USUAL_K, Speculation
from draftlight_backend.worker import Worker
from draftlight_models.errors import DraftlightError

from ..settings import ReplySettings
from .chat import Chat, Chats
from .settings_panel import SettingsPanel

Values = Mapping[Any, Any]


def appearance() -> dict[str, Any]:
    """Arguments for `mount_gradio_app`. The fonts are the system's, so that the page fetches none."""
    theme = gr.themes.Base(
        primary_hue="teal",
        neutral_hue="zinc",
        font=[gr.themes.Font(name) for name in ("Inter", "system-ui", "Segoe UI", "sans-serif")],
        font_mono=[gr.themes.Font(name) for name in ("ui-monospace", "Consolas", "monospace")],
    ).set(
        body_text_color_subdued="#63666c", body_background_fill="#fcfcfb", body_background_fill_dark="#17181b"
    )
    return {"theme": theme, "css": read("page.css") + read("reply.css") + read("models.css")}


def _fixed_html(html: str, elem_id: str, script: str | None = None) -> gr.HTML:
    """For our own markup only: Gradio evaluates a template, so chat text must never enter one."""
    return gr.HTML(html_template=html, apply_default_css=False, js_on_load=script, elem_id=elem_id)


class Page:
    def __init__(self, worker: Worker, chats: Chats, flags: ReplySettings, speculation: Speculation) -> None:
        self._worker = worker
        self._chats = chats
        self._speculation = speculation
        with gr.Blocks(title="Draftlight", fill_width=True, analytics_enabled=False) as self.blocks:
            self._tab = gr.Textbox(visible=False)
            self._panel = SettingsPanel(flags, speculation.drafter)
            with gr.Column(elem_id="app"):
                self._lay_out_chat()
                self._lay_out_composer()
            self._connect()

    def _lay_out_chat(self) -> None:
        with gr.Row(elem_id="top"):
            _fixed_html(read("header.html").replace("<!--icon-->", read("icon.svg")), elem_id="brand")
            self._new_chat = gr.Button("New chat", elem_id="new-chat", size="sm", scale=0, min_width=0)
            _fixed_html(read("models.html"), elem_id="models", script=read("models.js"))
            _fixed_html(read("tools.html"), elem_id="tools")
        prompts = read("examples.txt").splitlines()
        examples = "".join(f'<button type="button" class="dl-example">{escape(p)}</button>' for p in prompts)
        self._transcript = _fixed_html(
            read("transcript.html").replace("<!--examples-->", examples),
            script=read("transcript.js") + read("controls.js"),
            elem_id="transcript",
        )

    def _lay_out_composer(self) -> None:
        with gr.Column(elem_id="dock"):
            _fixed_html('<p id="problem" class="dl-note dl-error" role="alert" hidden></p>', elem_id="alerts")
            with gr.Column(elem_id="composer"):
                with gr.Row(elem_id="entry"):
                    self._message = gr.Textbox(
                        label="Message",
                        show_label=False,
                        placeholder="Write a message",
                        max_lines=8,
                        autofocus=True,
                        container=False,
                        elem_id="message",
                    )
                    self._send = gr.Button("Send", variant="primary", elem_id="send", scale=0, min_width=0)
                    self._stop = gr.Button("Stop", elem_id="stop", scale=0, min_width=0)
                with gr.Row(elem_id="steering"):
                    on, k = self._speculation.k > 0, self._speculation.k or USUAL_K
                    self._toggle = gr.Checkbox(
                        on, label="Speculation", container=False, elem_id="speculation"
                    )
                    self._k = gr.Slider(
                        1, MAX_K, k, step=1, label="k", container=False, buttons=[], elem_id="k"
                    )
                    self._highlights = gr.Checkbox(
                        True, label="Highlights", container=False, elem_id="highlights"
                    )
            _fixed_html(read("legend.html"), elem_id="legend")

    def _connect(self) -> None:
        steering: list[Any] = [self._toggle, self._k, self._panel.drafter]
        sending = [self._message, *steering, *self._panel.inputs]
        self._on([self._send.click, self._message.submit], self._send_message, sending, [self._message])
        self._on([control.change for control in steering], self._steer, steering, repeats=True)
        self._on([self._stop.click], lambda chat, values: chat.stop())
        self._on([self._new_chat.click], lambda chat, values: chat.clear())
        sliders = list(self._panel.sliders.values())
        # The transcript's scripts send `clear` for Skip, and `select` once a model is ready.
        self._on([self._transcript.clear], self._skip_compiling)
        self._on([self._transcript.select], self._adapt_settings, sliders, [self._panel.drafter, *sliders])
        switch = "on => { document.body.classList.toggle('dl-unmarked', !on); }"
        self._highlights.change(None, self._highlights, js=switch)

    def _on(
        self,
        triggers: Sequence[Any],
        handler: Callable[[Chat, Values], Any],
        inputs: Sequence[Any] = (),
        outputs: Sequence[Any] = (),
        repeats: bool = False,
    ) -> None:
        """Handlers return at once, so they skip Gradio's queue. The browser fills in which tab is asking."""

        def handle(tab: str, *values: Any) -> Any:
            return handler(self._chats.of(tab), dict(zip(inputs, values, strict=True)))

        gr.on(
            triggers,
            handle,
            [self._tab, *inputs],
            list(outputs),
            js=f"(_, ...values) => [window.draftlightTab, ...values.slice(0, {len(inputs)})]",
            queue=False,
            show_progress="hidden",
            trigger_mode="always_last" if repeats else "once",
            api_visibility="private",
            preprocess=False,  # our own checks name the cause; Gradio's would fail unseen
        )

    def _chosen_speculation(self, values: Values) -> Speculation:
        typed = values[self._k]  # the slider's number box can be empty or out of range while it is edited
        k = min(max(round(typed), 1), MAX_K) if isinstance(typed, int | float) else USUAL_K
        return replace(
            self._speculation, k=k if values[self._toggle] else 0, drafter=values[self._panel.drafter]
        )

    def _send_message(self, chat: Chat, values: Values) -> Any:
        if not values[self._message].strip():
            return gr.skip()
        try:
            chat.send(values[self._message], self._panel.read(values), self._chosen_speculation(values))
        except DraftlightError as error:
            chat.problem = str(error)
            return gr.skip()  # the text stays in the box
        chat.problem = ""
        return ""

    def _steer(self, chat: Chat, values: Values) -> None:
        chat.steer(self._chosen_speculation(values))

    def _skip_compiling(self, chat: Chat, values: Values) -> None:
        self._worker.skip_compiling = True

    def _adapt_settings(self, chat: Chat, values: Values) -> Any:
        info = self._worker.status
        return self._panel.adapt_to(info, values) if isinstance(info, EngineInfo) else gr.skip()
