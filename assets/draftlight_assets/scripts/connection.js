// Talking to the server. Gradio runs the page's scripts as one, with `element` and `trigger` in scope.
const byId = (id) => document.getElementById(id);

// The id rests in storage only between a page and its reload, so a duplicated tab gets its own.
window.draftlightTab = sessionStorage.draftlightTab || crypto.getRandomValues(new Uint32Array(4)).join("-");
const takeTabId = () => sessionStorage.removeItem("draftlightTab");
takeTabId();
addEventListener("pageshow", takeTabId);
addEventListener("pagehide", () => (sessionStorage.draftlightTab = window.draftlightTab));

const address = (route, query) => `/ui/${route}?` + new URLSearchParams({ tab: window.draftlightTab, ...query });

function showProblem(text) {
  Object.assign(byId("problem"), { textContent: text, hidden: !text });
}

// Gives null, and shows why, if the server refuses.
async function ask(route, query, options) {
  let answer;
  try {
    answer = (await (await fetch(address(route, query), options)).json()) ?? {};
  } catch {
    answer = { problem: "Draftlight did not answer. Is it still running?" };
  }
  const problem = answer.problem ?? answer.error?.message;
  if (problem || options) showProblem(problem ?? "");
  return problem ? null : answer;
}
const post = (route, body = {}) =>
  ask(route, {}, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

const MAX_FILE_BYTES = 256 << 20; // as in web/guard.py, which would cut the upload off
function upload(route, file) {
  if (file.size <= MAX_FILE_BYTES) return ask(`files/${route}`, { name: file.name }, { method: "POST", body: file });
  showProblem(`${file.name} is too large: ${Math.round(file.size / 1e6)} MB.`);
}

// For what needs the settings, which only Gradio can read (ui/actions.py).
function act(action) {
  window.draftlightAction = action;
  trigger("submit");
}

function setField(field, value) {
  if (field.value === value) return;
  field.value = value;
  field.dispatchEvent(new Event("input", { bubbles: true }));
}

// Listeners sit on the document, since Gradio mounts and replaces elements as it likes.
function on(type, selector, handler) {
  document.addEventListener(type, (event) => {
    const target = event.target.closest?.(selector);
    if (target) handler(target, event);
  });
}

// Each part of a patch (ui/routes/stream.py) goes to those who asked for it. Its HTML was escaped by the server.
const patchHandlers = [];
const onPatch = (name, handler) => patchHandlers.push([name, handler]);

// A hidden tab lets go: browsers allow six connections to a host, and drawing takes CPU from the model.
let source;
let launch;
function connect() {
  source?.close();
  if (document.hidden) return;
  source = new EventSource(address("events", { chat: location.hash.slice(1) }));
  source.onmessage = (event) => {
    const patch = JSON.parse(event.data);
    // The app has been started again, perhaps as another version or with other flags.
    if (patch.launch && patch.launch !== (launch ??= patch.launch)) return reload();
    for (const [name, handler] of patchHandlers) if (name in patch) handler(patch[name]);
  };
  source.onerror = () => {
    source.close(); // its own retry would ask for the chat that was open when it began
    setTimeout(connect, 2000);
    document.body.classList.remove("dl-busy");
    const banner = element.querySelector(".dl-banner");
    if (banner.querySelector(".dl-error")) return;
    banner.innerHTML = '<p class="dl-note dl-error">Draftlight is not running. Start it again to go on.</p>';
  };
}
function reload() {
  source.close();
  location.reload();
}
document.addEventListener("visibilitychange", connect);
addEventListener("hashchange", connect);

const mounted = new Promise((resolve) => {
  const NEEDED = ["model", "problem", "message", "system", "chosen-k", "context", "lab"];
  (function wait() {
    if (NEEDED.every(byId)) resolve();
    else setTimeout(wait, 30);
  })();
});
mounted.then(connect);
