// What every script uses to find, make and change elements.

/** @type {<Id extends string>(id: Id) => Id extends keyof PageElements ? PageElements[Id] : HTMLElement} */
export const byId = (id) => /** @type {any} */ (document.getElementById(id));

/** @type {<Tag extends keyof HTMLElementTagNameMap>(tag: Tag, properties?: Partial<HTMLElementTagNameMap[Tag]>) => HTMLElementTagNameMap[Tag]} */
export const create = (tag, properties) => Object.assign(document.createElement(tag), properties);

export const messageBox = () => byId("message").querySelector("textarea");
export const uniqueName = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** Listens on the document, since the stream replaces elements. @type {Listen} */
export const on = (type, selector, handler) =>
  document.addEventListener(type, (event) => {
    const target = event.target instanceof Element && event.target.closest(selector);
    if (target) handler(target, event);
  });

/** Keeps an event from every other listener, if the handler returns true. @type {Listen} */
export const intercept = (type, selector, handler) =>
  addEventListener(type, (event) => {
    const target = event.target instanceof Element && event.target.closest(selector);
    if (target && handler(target, event)) event.stopImmediatePropagation();
  }, { capture: true });

/** Assigning even the same text would move the caret. @type {(field: { value: string }, value: string) => void} */
export const setField = (field, value) => {
  if (field.value !== value) field.value = value;
};

// Keeps the nodes that have not changed, so that a selection or a half-made click survives the stream.
function morphChildren(/** @type {Node} */ shown, /** @type {Node} */ wanted) {
  const nodes = [...wanted.childNodes];
  nodes.forEach((node, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.appendChild(node);
    else if (old.isEqualNode(node)) return;
    else if (old.nodeType === Node.ELEMENT_NODE && old.cloneNode().isEqualNode(node.cloneNode())) morphChildren(old, node);
    else old.replaceWith(node);
  });
  while (shown.childNodes.length > nodes.length) shown.lastChild.remove();
}

/** The server has escaped the HTML. @type {(target: Element, html: string) => void} */
export const show = (target, html) => morphChildren(target, create("template", { innerHTML: html }).content);

export async function copy(button, text) {
  if (navigator.clipboard) await navigator.clipboard.writeText(text);
  else {
    // A page opened from another machine over plain HTTP has no clipboard object.
    const carrier = button.parentElement.appendChild(create("textarea", { value: text }));
    carrier.select();
    document.execCommand("copy");
    carrier.remove();
  }
  button.classList.add("dl-copied");
  setTimeout(() => button.classList.remove("dl-copied"), 1500);
}
