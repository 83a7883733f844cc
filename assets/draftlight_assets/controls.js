// The buttons that are not Gradio's own.
const actions = {
  ".dl-example": (button) => {
    const box = document.querySelector("#message textarea");
    box.value = button.textContent;
    box.dispatchEvent(new Event("input", { bubbles: true }));
    setTimeout(() => document.getElementById("send").click()); // after Gradio has taken the text
  },
  ".dl-copy": async (button) => {
    const code = button.closest(".dl-code").querySelector("code");
    if (navigator.clipboard) await navigator.clipboard.writeText(code.textContent);
    else {
      // A page opened from another machine over plain HTTP has no clipboard object.
      getSelection().selectAllChildren(code);
      document.execCommand("copy");
    }
    button.classList.add("dl-copied");
    setTimeout(() => button.classList.remove("dl-copied"), 1500);
  },
  "#skip-compiling": () => trigger("clear"),
  "#theme": () => document.body.classList.toggle("dark"),
  "#open-settings": () => document.querySelector("#settings .toggle-button").click(),
  "#send, #stop, #new-chat": () => document.querySelector("#message textarea").focus(),
};

document.addEventListener("click", (event) => {
  for (const [selector, action] of Object.entries(actions)) {
    const button = event.target.closest(selector);
    if (button) action(button);
  }
});
