// Asks for an ACL token.

import { h } from "./dom.js";
import { field, form } from "./parts.js";

/** @param {string | undefined} refusal Why the last token was not accepted. @param {(token: string) => void} use */
export function tokenPrompt(refusal, use) {
  // The pattern admits only what a header can hold.
  const input = h("input", { name: "token", type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
  return h("div", { class: "prompt card" }, form((values) => use(values.get("token")?.trim() ?? ""),
    h("h1", {}, "Enter a token"),
    h("p", { class: "muted" }, "The page shows only what your token may read. The token stays in this tab until you close it."),
    field("Secret ID", input),
    refusal && h("p", { class: "refusal", role: "alert" }, refusal),
    h("button", { class: "primary" }, "Continue")));
}
