// A cell for each node. Only the rows near the viewport are in the document, and the whole is one tab stop.

import { h } from "./dom.js";
import { afterKey, layOut } from "./fleet-layout.js";
import { address } from "./links.js";
import { redraw } from "./redraw.js";
import { lookOf } from "./states.js";
import { number, visible } from "./text.js";

/** @typedef {import("./fleet-layout.js").Row} Row */

const OVERSCAN = 120;
/** The height of what floats over the top and the bottom of the viewport. */
const COVERED = 96;

export class FleetPicture {
  /** Whether a click picks a node, instead of opening it. */
  isPicking = false;
  /** The ID of the node that the keyboard is on. */
  #activeId = "";
  /** The ID of the node that was last pointed at, by either means. */
  #pointedId = "";
  #layout = layOut([], 0);
  #width = 0;
  #picked;
  /** @type {WeakMap<Row, { marks: string, description: import("./dom.js").Description }>} */
  #described = new WeakMap();

  /** @param {Set<string>} picked */
  constructor(picked) {
    this.#picked = picked;
  }

  get pointed() {
    return this.#layout.nodes.find((node) => node.ID === this.#pointedId);
  }

  get #active() {
    return Math.max(0, this.#layout.nodes.findIndex((node) => node.ID === this.#activeId));
  }

  /** @param {Api.ListedNode[]} nodes */
  render(nodes) {
    const box = document.getElementById("picture")?.getBoundingClientRect();
    // The first frame only makes the box that the second measures.
    if (!box) redraw();
    const width = Math.floor(box?.width ?? 0);
    if (box && (nodes !== this.#layout.nodes || width !== this.#width)) {
      this.#layout = layOut(nodes, width);
      this.#width = width;
    }
    const { rows, height, indent, isNamed, cellWidth, rowHeight } = this.#layout;
    const active = this.#active;
    // A search can shorten the picture by more than the browser has yet scrolled back.
    const top = Math.min(-(box?.top ?? 0), Math.max(0, height - innerHeight));
    const isShown = (/** @type {Row} */ row) =>
      (row.top > top - OVERSCAN && row.top < top + innerHeight + OVERSCAN) || (row.start <= active && active < row.end);
    return h("div", {
      id: "picture",
      class: `${isNamed ? "named" : "compact"} ${indent ? "beside" : "above"}`,
      role: "listbox",
      tabindex: 0,
      "aria-label": "Nodes",
      "aria-describedby": "picture-keys",
      "aria-multiselectable": "true",
      "aria-activedescendant": rows.length > 0 && `cell-${active}`,
      style: { height: `${height}px`, "--indent": `${indent}px`, "--cell": `${cellWidth}px`, "--row": `${rowHeight}px` },
      onkeydown: this.#onKey,
      onclick: this.#onClick,
      onmousemove: this.#onPoint,
    }, rows.filter(isShown).map((row) => this.#row(row, active)));
  }

  /** Within one layout, a row changes only with what is active or picked in it. @param {Row} row @param {number} active */
  #row(row, active) {
    const nodes = this.#layout.nodes.slice(row.start, row.end);
    const marks = nodes.map((node, column) => Number(this.#picked.has(node.ID)) + (row.start + column === active ? 2 : 0)).join("");
    const known = this.#described.get(row);
    if (known?.marks === marks) return known.description;
    const description = this.#describe(row, active);
    this.#described.set(row, { marks, description });
    return description;
  }

  /** @param {Row} row @param {number} active */
  #describe({ top, start, end, group }, active) {
    const { nodes, isNamed } = this.#layout;
    const label = group && h("div", { class: "label", "aria-hidden": "true", title: visible(group.name) },
      h("bdi", {}, group.name || "(none)"), h("span", { class: "muted" }, number(group.size)));
    const cells = nodes.slice(start, end).map((node, column) => {
      const index = start + column;
      const { tone, mark, label: state } = lookOf(node.State);
      return h("div", {
        id: `cell-${index}`,
        class: `cell ${tone}${index === active ? " active" : ""}`,
        role: "option",
        "aria-label": visible([node.Name, state, node.Group].filter(Boolean).join(", ")),
        "aria-selected": String(this.#picked.has(node.ID)),
        "aria-posinset": index + 1,
        "aria-setsize": nodes.length,
      }, isNamed ? [h("span", {}, mark), h("bdi", {}, node.Name)] : mark);
    });
    return h("div", { key: top, class: "row", role: "presentation", style: { top: `${top}px` } }, label, cells);
  }

  /** @param {Event} event */
  #nodeAt(event) {
    const cell = event.target instanceof Element ? event.target.closest(".cell") : null;
    return cell ? this.#layout.nodes[Number(cell.getAttribute("aria-posinset")) - 1] : undefined;
  }

  /** @param {Api.ListedNode} node */
  #activate(node) {
    this.#activeId = node.ID;
    this.#pointedId = node.ID;
    redraw();
  }

  /** @param {Api.ListedNode} node */
  #toggle(node) {
    if (!this.#picked.delete(node.ID)) this.#picked.add(node.ID);
    this.#activate(node);
  }

  #onPoint = (/** @type {MouseEvent} */ event) => {
    const node = this.#nodeAt(event);
    if (!node || node.ID === this.#pointedId) return;
    this.#pointedId = node.ID;
    redraw();
  };

  #onClick = (/** @type {MouseEvent} */ event) => {
    const node = this.#nodeAt(event);
    if (!node) return;
    if (this.isPicking || event.shiftKey) this.#toggle(node);
    else location.hash = address("node", node.ID);
  };

  #onKey = (/** @type {KeyboardEvent} */ event) => {
    const node = this.#layout.nodes[this.#active];
    if (!node || event.altKey || event.ctrlKey || event.metaKey) return;
    const target = afterKey(this.#layout, this.#active, event.key);
    if (target !== undefined) this.#moveTo(target, /** @type {HTMLElement} */ (event.currentTarget));
    else if (event.key === " ") this.#toggle(node);
    else if (event.key === "Enter") location.hash = address("node", node.ID);
    else return;
    event.preventDefault();
  };

  /** @param {number} index @param {HTMLElement} picture */
  #moveTo(index, picture) {
    const { nodes, rows, rowHeight } = this.#layout;
    const node = nodes[index];
    const row = rows.find(({ end }) => index < end);
    if (!node || !row) return;
    this.#activate(node);
    const top = picture.getBoundingClientRect().top + row.top;
    const lowest = innerHeight - COVERED - rowHeight;
    if (top < COVERED) scrollBy(0, top - COVERED);
    else if (top > lowest) scrollBy(0, top - lowest);
  }
}
