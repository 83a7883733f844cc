// The API view: what to paste into a client, and the clients' requests (ui/views/traffic.py).
import { byId, copy, create, on, show } from "./dom.js";
import { post } from "./requests.js";
import { onPatch } from "./stream.js";

const dialog = byId("api");
let opened = 0; // the request whose reply is on show

function showSettings(/** @type {boolean} */ needsKey) {
  const key = needsKey ? "YOUR_API_KEY" : "none";
  const settings = {
    "Base URL": `${location.origin}/v1`,
    Model: "default",
    "OpenAI clients": `OPENAI_BASE_URL=${location.origin}/v1 OPENAI_API_KEY=${key}`,
    "Anthropic clients": `ANTHROPIC_BASE_URL=${location.origin} ANTHROPIC_API_KEY=${key}`,
  };
  byId("api-settings").replaceChildren(
    ...Object.entries(settings).flatMap(([name, value]) => {
      const entry = create("dd");
      const copier = create("button", { type: "button", textContent: "Copy", ariaLabel: `Copy: ${name}` });
      entry.append(create("code", { textContent: value }), copier);
      return [create("dt", { textContent: name }), entry];
    }),
  );
}

const ask = () => post("api/show", { number: opened });
on("click", "#open-api", async () => {
  dialog.showModal();
  showSettings((await ask())?.needs_key);
});
dialog.addEventListener("close", () => post("api/hide"));
onPatch("launch", () => post("api/hide").then(() => dialog.open && ask())); // a reload or a restart has come between

on("click", "#api-settings button", (button) => copy(button, button.previousElementSibling.textContent));
on("click", "#clear-api", () => post("api/clear"));
const numberOf = (/** @type {HTMLElement} */ button) => Number(button.parentElement.dataset.exchange);
on("click", "#exchanges [data-stop]", (button) => post("api/stop", { number: numberOf(button) }));
on("click", "#exchanges [data-open]", (button) => {
  opened = opened === numberOf(button) ? 0 : numberOf(button);
  ask();
});

// Each line keeps its own element, so that a new request neither takes the focus nor a half-made click.
onPatch("api", (html) => {
  const list = byId("exchanges");
  const shown = new Map([...list.children].map((row) => [row.id, row]));
  const wanted = [...create("template", { innerHTML: html }).content.children];
  for (const [id, row] of shown) if (!wanted.some((each) => each.id === id)) row.remove();
  wanted.forEach((row, at) => {
    if (shown.has(row.id)) show(shown.get(row.id), row.innerHTML);
    else list.insertBefore(row, list.children[at] ?? null);
  });
});
onPatch("api-busy", (count) => byId("open-api").toggleAttribute("data-busy", count > 0));
