// A command to copy. The page never runs one.

import { h } from "./dom.js";
import { redraw } from "./redraw.js";

const CONFIRMATION_MS = 2000;

/** The command that was just copied, and what its button says. */
let latest = { text: "", result: "" };

/** @param {string} text */
export function command(text) {
  const onclick = async (/** @type {MouseEvent} */ event) => {
    const code = /** @type {HTMLElement} */ (event.currentTarget).previousElementSibling;
    if (!code) return;
    const attempt = { text, result: (await copy(code)) ? "Copied" : "Selected" };
    latest = attempt;
    redraw();
    setTimeout(() => {
      attempt.text = "";
      redraw();
    }, CONFIRMATION_MS);
  };
  const label = latest.text === text ? latest.result : "Copy";
  return h("span", { class: "command" }, h("code", {}, text), h("button", { type: "button", "aria-live": "polite", onclick }, label));
}

/** Copies the text as it is shown, so that nothing invisible reaches a terminal. @param {Element} code */
async function copy(code) {
  try {
    await navigator.clipboard.writeText(code.textContent ?? "");
    return true;
  } catch {
    // A page that is served over plain HTTP has no `navigator.clipboard`.
    getSelection()?.selectAllChildren(code);
    return document.execCommand("copy");
  }
}
