// Types for the check of the scripts. The browser never loads this.
// biome-ignore lint/suspicious/noExplicitAny: JSON from the server, or an element that only its selector describes
type Loose = any;
type Listen = (type: string, selector: string, handler: (target: Loose, event: Loose) => unknown) => void;
type Fields = Record<string, Loose>;
type Answer = Fields & { problem?: string; cause?: string };
type Visit = { id: string; chat: string | null; texts: Record<string, string>; stamps: Record<string, number>; takenBack: Fields };
type Change = { route: string; fields: Fields; visit?: Visit; whenKept?: (answer: Answer) => void };

type PageElements = Record<"api" | "viewer" | "tuning" | "explaining" | "preview" | "models-panel", HTMLDialogElement> &
  Record<"chat-search" | "preset-name" | "default-preset" | "span" | "models-filter" | "other-model" | "other-draft", HTMLInputElement> &
  Record<"preset" | "encoding", HTMLSelectElement> & { turn: HTMLTemplateElement; "models-settings": HTMLFormElement };

// Every element that the scripts look for is an HTML one.
interface ParentNode {
  querySelector<Tag extends keyof HTMLElementTagNameMap>(selector: Tag): HTMLElementTagNameMap[Tag];
  querySelector(selector: string): HTMLElement;
  querySelectorAll<Tag extends keyof HTMLElementTagNameMap>(selector: Tag): NodeListOf<HTMLElementTagNameMap[Tag]>;
  querySelectorAll(selector: string): NodeListOf<HTMLElement>;
}
interface Element extends HTMLOrSVGElement {
  closest(selector: string): HTMLElement;
}
