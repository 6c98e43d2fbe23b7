// The pieces from which every view is built.

import { h } from "./dom.js";
import { number } from "./text.js";
import { clock } from "./time.js";
import { currentToken } from "./token.js";

/** @typedef {import("./dom.js").Child} Child */
/**
 * One screen. It is made anew for each address.
 * @typedef {object} View
 * @property {import("./live.js").Resources} resources What to read again after each change.
 * @property {() => string} title
 * @property {() => Child} render
 * @property {() => void} [close]
 */

/** @param {string} kind @param {string} name @param {...Child} beside */
export function heading(kind, name, ...beside) {
  const title = h("h1", {}, kind && h("span", { class: "muted" }, kind, " "), h("bdi", {}, name));
  return h("div", { class: "heading" }, title, beside);
}

/** @param {string} title @param {...Child} content */
export const section = (title, ...content) => h("section", {}, h("h2", {}, title), h("div", { class: "card" }, content));

/** @param {...Child} text */
export const note = (...text) => h("p", { class: "note" }, text);

/** Qualifies a statement that there is nothing, since the server leaves out what a token may not read. */
export const withinSight = () => (currentToken() ? " that this token may read" : "");

/** Says that a list is cut short. @param {number} hidden @param {string} what */
export const more = (hidden, what) => hidden > 0 && note(`Not shown: ${number(hidden)} ${what}.`);

/** The answer to a view's main question. @param {"good" | "busy" | "warn" | "bad"} tone @param {...Child} content */
export function verdict(tone, ...content) {
  const mark = { good: "✓", busy: "…", warn: "!", bad: "×" }[tone];
  return h("div", { class: `verdict ${tone}` }, h("span", { class: "mark", "aria-hidden": "true" }, mark), content);
}

/**
 * Shows a resource, or why it cannot be shown.
 * @template T @param {import("./api.js").Resource<T>} resource @param {(value: T) => Child} show
 */
export function loaded({ value, error }, show) {
  if (value !== undefined) return show(value);
  if (!error) return note("Loading…");
  const lead = { 403: "This token may not read this.", 404: "Not found." }[error.status] ?? "Not available.";
  return note(h("strong", {}, lead), " ", prose(error.message));
}

/** The whole view of something that does not exist. @param {string} kind @param {string} name @param {string} why */
export function notFound(kind, name, why) {
  const ways = note("Search the ", h("a", { href: "#/fleet" }, "fleet"), ", or ", h("a", { href: "#/find" }, "find it by name"), ".");
  return [heading(kind, name), section("Not found", note(prose(why)), ways)];
}

const TIME_OR_CODE = /(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?Z|`[^`]+`)/;

/** A sentence of the server's, with its times in the reader's zone. @param {string} text */
export function prose(text) {
  return text.split(TIME_OR_CODE).map((piece, index) => {
    if (index % 2 === 0) return piece;
    return piece.startsWith("`") ? h("code", {}, piece.slice(1, -1)) : clock(piece);
  });
}

/** Labelled values. Those with no value are left out. @param {"facts" | "lines"} layout @param {[string, Child][]} pairs */
export function labelled(layout, pairs) {
  const given = pairs.filter(([, value]) => value);
  const item = (/** @type {[string, Child]} */ [label, value]) => h("div", { key: label }, h("dt", {}, label), h("dd", {}, value));
  return given.length > 0 && h("dl", { class: layout }, given.map(item));
}

/**
 * An empty column is left out. On a phone each row becomes a block, in which the cells carry the names of their columns.
 * @param {string[]} columns @param {{ key: string | number, cells: Child[] }[]} rows
 */
export function table(columns, rows) {
  const isUsed = columns.map((_, at) => rows.some(({ cells }) => cells[at]));
  const cellsOf = (/** @type {Child[]} */ cells) =>
    cells.map((cell, at) => isUsed[at] && h("td", { "data-column": columns[at] }, cell));
  return h("table", {},
    h("thead", {}, h("tr", {}, columns.map((column, at) => isUsed[at] && h("th", { scope: "col" }, column)))),
    h("tbody", {}, rows.map(({ key, cells }) => h("tr", { key }, cellsOf(cells)))));
}

/** @param {number} part @param {number} whole */
export const percent = (part, whole) => `${whole > 0 ? Math.min(100, Math.max(0, (100 * part) / whole)) : 0}%`;

/** A bar that repeats figures which stand beside it. @param {number} whole @param {[string, number][]} shares By tone. */
export function bar(whole, shares, /** @type {Child} */ overlay = null) {
  const fills = shares.map(([tone, part]) => h("span", { class: `fill ${tone}`, style: { width: percent(part, whole) } }));
  return h("span", { class: "bar", "aria-hidden": "true" }, fills, overlay);
}

/** @param {string} label @param {Child} control */
export const field = (label, control) => h("label", { class: "field" }, h("span", {}, label), control);

/** @param {string[]} values @param {string} chosen @param {string} [ifEmpty] What to call the empty value. */
export function options(values, chosen, ifEmpty) {
  const all = [...new Set([...values, chosen])];
  return all.map((value) => h("option", { key: value, value, selected: value === chosen }, value || ifEmpty));
}

/** A form that the browser never sends. @param {(values: URLSearchParams) => void} submit @param {...Child} content */
export function form(submit, ...content) {
  const onsubmit = (/** @type {SubmitEvent} */ event) => {
    event.preventDefault();
    const entries = [...new FormData(/** @type {HTMLFormElement} */ (event.target))];
    submit(new URLSearchParams(entries.map(([name, value]) => [name, String(value)])));
  };
  return h("form", { onsubmit, autocomplete: "off", spellcheck: "false", autocapitalize: "off" }, content);
}
