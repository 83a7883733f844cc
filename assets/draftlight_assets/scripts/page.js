// Gradio runs the page's scripts as one, in the order of ui/page.py, with `element` in scope. All use these.
const byId = (id) => document.getElementById(id);
const create = (tag, properties) => Object.assign(document.createElement(tag), properties);
const messageBox = () => document.querySelector("#message textarea");
const uniqueName = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
const isBusy = () => document.body.classList.contains("dl-busy");

// Listeners sit on the document, since Gradio mounts and replaces elements as it likes.
function on(type, selector, handler) {
  document.addEventListener(type, (event) => {
    const target = event.target.closest?.(selector);
    if (target) handler(target, event);
  });
}

// This keeps an event from every other listener, Gradio's included, if the handler returns true.
function intercept(type, selector, handler) {
  const listener = (event) => {
    const target = event.target.closest?.(selector);
    if (target && handler(target, event)) event.stopImmediatePropagation();
  };
  addEventListener(type, listener, { capture: true });
}

function setField(field, value) {
  if (field.value === value) return;
  field.value = value;
  field.dispatchEvent(new Event("input", { bubbles: true }));
}

// What a control is given in here is not taken for a change by the user.
let isDrawing = false;
function drawing(work) {
  isDrawing = true;
  try {
    work();
  } finally {
    isDrawing = false;
  }
}

const mounted = new Promise((resolve) => {
  const NEEDED = ["model", "problem", "message", "system", "stops", "preset", "drafter", "unsure", "highlights", "chosen-k", "context", "lab"];
  (function wait() {
    if (NEEDED.every(byId)) resolve();
    else setTimeout(wait, 30);
  })();
});
