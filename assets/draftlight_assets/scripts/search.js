// Shows where a search matched, in the chat that was opened from it.
import { on } from "./dom.js";
import { onPatch } from "./stream.js";
import { articleOf, scroller, stopFollowing } from "./transcript.js";

let sought = null; // { turn, words }, until the stream has brought that turn

export function showMatch(match) {
  CSS.highlights?.delete("dl-match");
  sought = match;
  scrollToMatch();
}

// A word of a reply may lie across several tokens' elements.
function rangesOf(word, part) {
  const walker = document.createTreeWalker(part, NodeFilter.SHOW_TEXT);
  const nodes = [];
  let text = "";
  while (walker.nextNode()) {
    nodes.push({ node: walker.currentNode, start: text.length });
    text += walker.currentNode.textContent;
  }
  /** @type {(offset: number) => [Node, number]} */
  const pointAt = (offset) => {
    const { node, start } = nodes.findLast((each) => each.start <= offset);
    return [node, offset - start];
  };
  const at = text.indexOf(word);
  if (at < 0) return [];
  const range = new Range();
  range.setStart(...pointAt(at));
  range.setEnd(...pointAt(at + word.length));
  return [range];
}

function scrollToMatch() {
  const article = sought && articleOf(sought.turn);
  if (!article) return;
  const parts = [...article.querySelectorAll(".dl-message, [data-part=reply], .dl-files summary")];
  const ranges = sought.words.flatMap((word) => parts.flatMap((part) => rangesOf(word, part)));
  sought = null;
  CSS.highlights?.set("dl-match", new Highlight(...ranges));
  const centre = () => {
    stopFollowing();
    const { top } = (ranges[0] ?? article).getBoundingClientRect();
    scroller.scrollTop += top - scroller.getBoundingClientRect().top - scroller.clientHeight / 3;
  };
  centre();
  // The turns around it have their true heights only once they have been drawn.
  requestAnimationFrame(() => requestAnimationFrame(centre));
}
onPatch("turns", scrollToMatch);
on("input", "#chat-search", () => showMatch(null));
