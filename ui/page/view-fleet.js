// The fleet as a picture, with its search, its legend and the nodes picked for a forecast.

import { api } from "./api.js";
import { h } from "./dom.js";
import { FleetPicture } from "./fleet-picture.js";
import { addressWith, nodeLink } from "./links.js";
import { refreshNow } from "./live.js";
import { field, heading, loaded, note, options } from "./parts.js";
import { redraw } from "./redraw.js";
import { badge, lookOf, NODE_STATES } from "./states.js";
import { count, number } from "./text.js";

/** Their IDs must fit in the address of one request. */
const MAX_PICKED = 1000;

/** The IDs of the picked nodes. They outlast a look at another view. @type {Set<string>} */
const picked = new Set();

/** Each word must be in the node's name, group or state, or begin its ID. @param {Api.ListedNode[]} nodes @param {string} search */
function matching(nodes, search) {
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  if (words.length === 0) return nodes;
  return nodes.filter((node) => {
    const text = `${node.Name} ${node.Group} ${node.State}`.toLowerCase();
    // A short word would begin many IDs by chance.
    return words.every((word) => text.includes(word) || (word.length >= 8 && node.ID.toLowerCase().startsWith(word)));
  });
}

/** @param {Api.ListedNode[]} all @param {string} search @param {string} state */
function select(all, search, state) {
  const found = matching(all, search);
  const tally = new Map(NODE_STATES.map((name) => [name, 0]));
  for (const node of found) tally.set(node.State, (tally.get(node.State) ?? 0) + 1);
  return { all, search, state, tally, shown: state ? found.filter((node) => node.State === state) : found };
}

/** @param {string} label @param {() => void} act @param {import("./dom.js").Props} [props] */
function button(label, act, props) {
  const onclick = () => {
    act();
    redraw();
  };
  return h("button", { type: "button", onclick, ...props }, label);
}

/** @param {URLSearchParams} query @returns {import("./parts.js").View} */
export function fleetView(query) {
  const asked = { by: query.get("by") || "datacenter", q: query.get("q") ?? "", state: query.get("state") ?? "" };
  const nodes = api.nodes(asked.by);
  const picture = new FleetPicture(picked);
  let selection = select([], "", "");

  /** @param {Partial<typeof asked>} changes */
  function ask(changes) {
    Object.assign(asked, changes);
    if (changes.by) {
      nodes.query = { by: changes.by };
      refreshNow();
    }
    redraw();
    history.replaceState(null, "", addressWith("fleet", asked));
  }

  function controls() {
    const valueOf = (/** @type {Event} */ event) => /** @type {HTMLInputElement} */ (event.target).value;
    const oninput = (/** @type {Event} */ event) => ask({ q: valueOf(event) });
    const onchange = (/** @type {Event} */ event) => ask({ by: valueOf(event) });
    return h("div", { class: "controls" },
      field("Search", h("input", { type: "search", value: query.get("q"), placeholder: "name, group, state or ID", spellcheck: "false", oninput })),
      field("Group by", h("select", { onchange }, options(nodes.value?.Keys ?? ["datacenter"], asked.by))),
      button("Pick nodes", () => (picture.isPicking = !picture.isPicking), { "aria-pressed": String(picture.isPicking) }));
  }

  function legend() {
    const present = [...selection.tally].filter(([state, size]) => size > 0 || state === asked.state);
    return h("div", { class: "legend", role: "group", "aria-label": "Show only one state" }, present.map(([state, size]) => {
      const { tone, mark, label } = lookOf(state);
      const isOnly = state === asked.state;
      return h("button", { key: state, type: "button", "aria-pressed": String(isOnly), onclick: () => ask({ state: isOnly ? "" : state }) },
        h("span", { class: `cell ${tone}`, "aria-hidden": "true" }, mark), `${number(size)} ${label}`);
    }));
  }

  function footer() {
    const { shown } = selection;
    const node = picture.pointed;
    const canPickAll = picture.isPicking && shown.length > 0 && shown.length <= MAX_PICKED;
    const forecast = picked.size > MAX_PICKED
      ? h("span", {}, `Over ${count(MAX_PICKED, "node")}: use a selector`)
      : h("a", { class: "button primary", href: addressWith("forecast", [...picked].map((id) => ["node", id])) }, `Forecast ${count(picked.size, "node")}`);
    return h("div", { class: "footer" },
      h("p", {}, node
        ? [nodeLink(node), " ", badge(node.State), " ", h("bdi", { class: "muted" }, node.Group)]
        : h("span", { class: "muted" }, picture.isPicking ? "Choose nodes for a forecast" : "Choose a node to open it")),
      h("p", { id: "picture-keys", class: "muted" }, "Arrows move, Enter opens, Space picks"),
      canPickAll && button(`Pick all ${number(shown.length)}`, () => shown.forEach(({ ID }) => picked.add(ID))),
      picked.size > 0 && [button("Clear", () => picked.clear()), forecast]);
  }

  /** @param {Api.Nodes} reply */
  function body({ Nodes }) {
    if (Nodes.length === 0) return note("No node has joined.");
    if (selection.shown.length === 0) return [legend(), note("No node matches.")];
    return [legend(), h("div", { class: "padded" }, picture.render(selection.shown)), footer()];
  }

  function render() {
    const all = nodes.value?.Nodes;
    if (all && (all !== selection.all || asked.q !== selection.search || asked.state !== selection.state)) {
      selection = select(all, asked.q, asked.state);
    }
    const part = all && selection.shown.length < all.length ? `${number(selection.shown.length)} of ` : "";
    return [
      heading("", "Fleet", h("span", { class: "muted", role: "status" }, all && part + count(all.length, "node"))),
      controls(),
      h("div", { class: "card" }, loaded(nodes, body)),
    ];
  }

  const closed = new AbortController();
  for (const event of ["scroll", "resize"]) addEventListener(event, redraw, { passive: true, signal: closed.signal });
  return { resources: [nodes], title: () => "Fleet", render, close: () => closed.abort() };
}

/** Another token may not be allowed to know of them. */
export function forgetPicked() {
  picked.clear();
}
