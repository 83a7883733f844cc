// What can be done with a message: copy, edit, regenerate, continue, and go through its versions.
async function copy(button, text) {
  if (navigator.clipboard) await navigator.clipboard.writeText(text);
  else {
    // A page opened from another machine over plain HTTP has no clipboard object.
    const carrier = document.body.appendChild(Object.assign(document.createElement("textarea"), { value: text }));
    carrier.select();
    document.execCommand("copy");
    carrier.remove();
  }
  button.classList.add("dl-copied");
  setTimeout(() => button.classList.remove("dl-copied"), 1500);
}
on("click", ".dl-copy", (button) => copy(button, button.closest(".dl-code").querySelector("code").textContent));

// The app's own window reaches nothing but the app (desktop/window.py).
for (const type of new URLSearchParams(location.search).has("window") ? ["click", "auxclick"] : []) {
  on(type, ".dl-reply a", (link, event) => {
    if (event.button > 1) return;
    event.preventDefault();
    post("open-link", { url: link.href });
  });
}

// The editor goes when its turn does, so a text that is refused stays in it.
const EDITOR = `<textarea aria-label="Edit the message" rows="3"></textarea>
<button type="button" data-action="cancel-edit">Cancel</button><button class="dl-primary">Send</button>`;
function edit(article, message) {
  if (article.querySelector(".dl-editor")) return;
  const form = Object.assign(document.createElement("form"), { className: "dl-editor", innerHTML: EDITOR });
  article.querySelector(".dl-message").before(form);
  Object.assign(form.elements[0], { value: message }).focus();
}
on("submit", ".dl-editor", (form, event) => {
  event.preventDefault();
  act({ name: "edit", turn: form.closest("article").dataset.turn, message: form.elements[0].value });
});
on("keydown", ".dl-editor textarea", (box, event) => {
  if (event.key === "Escape") box.form.remove();
  else if (event.key === "Enter" && !event.shiftKey) box.form.requestSubmit();
  else return;
  event.preventDefault();
});

on("click", "article [data-action]", async (button) => {
  const article = button.closest("article");
  const [name, turn] = [button.dataset.action, article.dataset.turn];
  if (name === "regenerate" || name === "continue") return act({ name, turn });
  if (name === "version") return post("version", { turn: button.dataset.to });
  if (name === "cancel-edit") return button.form.remove();
  const texts = await ask("text", { turn });
  if (texts && name === "edit") edit(article, texts.message);
  else if (texts) copy(button, name === "copy" ? texts.answer : texts.message);
});
