// A dry run of a drain. It is costly, so it runs when its address is opened, and not after each change.

import { api } from "./api.js";
import { h } from "./dom.js";
import { forecastResult } from "./forecast-result.js";
import { addressWith } from "./links.js";
import { field, form, heading, loaded, note, options, section } from "./parts.js";
import { redraw } from "./redraw.js";
import { clock, now } from "./time.js";

const OPTIONS = ["selector", "whole_datacenter", "max_nodes", "by", "hook", "window"];
const DEFAULT_DEADLINE = "1h";
const NO_DEADLINE = "none";

/** The server's query for the query of an address. @param {URLSearchParams} asked */
function serverQuery(asked) {
  const query = new URLSearchParams(asked.getAll("node").map((node) => ["node", node]));
  for (const name of OPTIONS) {
    const value = asked.get(name)?.trim();
    if (value) query.set(name, value);
  }
  const deadline = asked.get("deadline")?.trim() || DEFAULT_DEADLINE;
  if (deadline !== NO_DEADLINE) query.set("deadline", deadline);
  return query;
}

/** @param {URLSearchParams} asked @returns {import("./parts.js").View} */
export function forecastView(asked) {
  const nodes = api.nodes("datacenter");
  const chosen = new Set(asked.getAll("node"));
  /** @type {Map<string, string>} */
  let names = new Map();
  const closed = new AbortController();
  let running = new AbortController();
  /** @type {{ forecast: ReturnType<typeof api.forecast>, query: URLSearchParams, at: number } | undefined} */
  let run;
  let lacksNodes = false;

  /** @param {URLSearchParams} values @returns {boolean} Whether they name any node. */
  function start(values) {
    const query = serverQuery(values);
    if (!query.has("node") && !query.has("selector")) return false;
    running.abort();
    running = new AbortController();
    const forecast = api.forecast(query);
    run = { forecast, query, at: now() };
    void forecast.refresh(AbortSignal.any([closed.signal, running.signal])).then(redraw);
    return true;
  }

  /** @param {URLSearchParams} values */
  function submit(values) {
    const typed = values.get("names")?.split(/[\s,]+/).filter(Boolean) ?? [];
    values.delete("names");
    for (const node of new Set([...chosen, ...typed.map(idOf)])) values.append("node", node);
    lacksNodes = !start(values);
    history.replaceState(null, "", addressWith("forecast", values));
    redraw();
  }

  /** An attached engine takes only IDs. A name that is not unique is left for the server to refuse. @param {string} typed */
  function idOf(typed) {
    const [only, other] = nodes.value?.Nodes.filter((node) => node.Name === typed) ?? [];
    return only && !other ? only.ID : typed;
  }

  /** @param {string} id */
  function chip(id) {
    const onclick = () => {
      chosen.delete(id);
      redraw();
    };
    return h("button", { key: id, type: "button", onclick }, h("span", { class: "unseen" }, "Remove "), h("bdi", {}, names.get(id) ?? id), " ×");
  }

  /** @param {string} label @param {string} name @param {string} placeholder */
  const input = (label, name, placeholder) => field(label, h("input", { name, placeholder, value: asked.get(name) }));

  /** @param {string} label @param {string} name @param {string[]} [values] */
  const select = (label, name, values = []) => field(label, h("select", { name }, options(["", ...values], asked.get(name) ?? "", "none")));

  const render = () => [
    heading("", "Forecast"),
    h("p", { class: "summary" }, "A dry run of a drain, by the real planners on a copy of the cluster. It changes nothing."),
    h("div", { class: "card" }, form(submit,
      chosen.size > 0 && h("div", { class: "chips" }, [...chosen].map(chip)),
      h("div", { class: "fields wide" },
        input(chosen.size > 0 ? "More nodes" : "Nodes", "names", "names or IDs"),
        input("Selector", "selector", "class=web,meta.rack=r1*")),
      h("div", { class: "fields" },
        input("Deadline", "deadline", `${DEFAULT_DEADLINE} (or “${NO_DEADLINE}”)`),
        input("Nodes at once", "max_nodes", "2, or 10%"),
        select("Finish each", "by", nodes.value?.Keys),
        select("Hook", "hook", nodes.value?.Hooks),
        select("Window", "window", nodes.value?.Windows)),
      h("div", { class: "actions" },
        h("button", { class: "primary" }, "Run the forecast"),
        h("label", {},
          h("input", { type: "checkbox", name: "whole_datacenter", value: "true", checked: asked.get("whole_datacenter") === "true" }),
          " The selector may take a whole datacenter"),
        h("a", { href: "#/fleet" }, "Pick nodes from the fleet")),
      lacksNodes && h("p", { class: "refusal", role: "alert" }, "Name a node, or give a selector."))),
    run && result(run),
  ];

  /** @param {NonNullable<typeof run>} finished */
  function result({ forecast, query, at }) {
    if (forecast.value) return [forecastResult(forecast.value, query), h("p", { class: "summary" }, "As of ", clock(at), ". A forecast does not update by itself.")];
    return section("Result", h("div", { role: "status" }, forecast.error ? loaded(forecast, () => null) : note("Running the forecast…")));
  }

  void nodes.refresh(closed.signal).then(() => {
    names = new Map(nodes.value?.Nodes.map((node) => [node.ID, node.Name]));
    redraw();
  });
  start(asked);
  return { resources: [], title: () => "Forecast", render, close: () => closed.abort() };
}
