// Starts the page, once Gradio has mounted its markup.
import "./api.js";
import "./controls.js";
import "./exchange.js";
import "./files.js";
import "./lab.js";
import "./messages.js";
import "./models/panel.js";
import "./steering.js";
import { messageBox } from "./dom.js";
import { restoreChats } from "./panels.js";
import { fetchSettings } from "./settings.js";
import { follow } from "./stream.js";
import { join } from "./visits.js";

// Gradio's loading screen leaves a clock that asks for every frame, which takes a tenth of a core from the model.
// Nothing of ours has asked for one yet, so every request so far can go. HTML numbers them from 1.
requestAnimationFrame(() => {
  for (let request = requestAnimationFrame(() => {}); request > 0; request--) cancelAnimationFrame(request);
});

restoreChats();
messageBox().focus();
fetchSettings();
follow(join);
