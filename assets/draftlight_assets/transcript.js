// Applies the server's patches (ui/stream.py). Gradio runs this with `element` and `trigger` in scope.
// All HTML in a patch was escaped by the server.
const scroller = element.querySelector(".dl-scroll");
const turns = element.querySelector(".dl-turns");
const banner = element.querySelector(".dl-banner");
const TURN = '<div class="dl-message"></div><div class="dl-reply"></div><div class="dl-footer"></div>';

sessionStorage.draftlightTab ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
window.draftlightTab = sessionStorage.draftlightTab;

// Keeps the nodes that have not changed, so that a selection or a half-made click survives the stream.
function morphChildren(shown, wanted) {
  const nodes = [...wanted.childNodes];
  nodes.forEach((node, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.nodeType === Node.ELEMENT_NODE && old.cloneNode().isEqualNode(node.cloneNode())) {
      morphChildren(old, node);
    } else old.replaceWith(node);
  });
  while (shown.childNodes.length > nodes.length) shown.lastChild.remove();
}

function show(target, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  morphChildren(target, template.content);
}

function resize(parent, count, tag, html) {
  while (parent.children.length > count) parent.lastElementChild.remove();
  while (parent.children.length < count) parent.appendChild(document.createElement(tag)).innerHTML = html;
}

function patchTurn({ index, length, pieces }) {
  const [message, reply, footer] = turns.children[index].children;
  resize(reply, length - 2, "div", "");
  const targets = [message, footer, ...reply.children];
  for (const [place, html] of Object.entries(pieces)) show(targets[place], html);
}

// The view follows the reply until the user scrolls up, and again once they are back at the bottom.
let following = true;
let lastTop = 0;
scroller.addEventListener("scroll", () => {
  const atBottom = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  following = atBottom || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
});
const follower = new ResizeObserver(() => {
  if (following && turns.children.length) scroller.scrollTop = scroller.scrollHeight;
});
follower.observe(turns);
follower.observe(scroller);

function apply(patch) {
  if ("count" in patch) {
    following ||= patch.count !== turns.children.length;
    resize(turns, patch.count, "article", TURN);
  }
  patch.turns?.forEach(patchTurn);
  if ("banner" in patch) show(banner, patch.banner);
  if ("model" in patch) show(document.getElementById("model"), patch.model);
  if ("busy" in patch) document.body.classList.toggle("dl-busy", patch.busy);
  if ("problem" in patch) {
    Object.assign(document.getElementById("problem"), { textContent: patch.problem, hidden: !patch.problem });
  }
  if (patch.ready) trigger("select");
}

// A hidden tab lets go: browsers allow six connections to a host, and drawing takes CPU from the model.
let source;
function connect() {
  source?.close();
  if (document.hidden) return;
  source = new EventSource(`/ui/events?tab=${window.draftlightTab}`);
  source.onmessage = (event) => apply(JSON.parse(event.data));
  source.onerror = () => {
    if (banner.querySelector(".dl-error")) return;
    show(banner, '<p class="dl-note dl-error">Draftlight is not running. Start it again to go on.</p>');
  };
}
document.addEventListener("visibilitychange", connect);

// Gradio mounts the page's components one at a time.
(function connectOnceMounted() {
  if (document.getElementById("model") && document.getElementById("problem")) connect();
  else setTimeout(connectOnceMounted, 30);
})();
