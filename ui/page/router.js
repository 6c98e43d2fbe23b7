// Which view an address shows.

import { notFound } from "./parts.js";
import { findView } from "./view-find.js";
import { fleetView } from "./view-fleet.js";
import { forecastView } from "./view-forecast.js";
import { historyView } from "./view-history.js";
import { namespacedView } from "./view-job.js";
import { drainView, nodeView } from "./view-node.js";
import { overview } from "./view-overview.js";
import { rollView } from "./view-roll.js";

/** @param {string} segment */
function decoded(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    // A chat program has cut the address short, or the name has a bare percent sign.
    return segment;
  }
}

/** @param {string} hash */
export function parse(hash) {
  const [path = "", ...query] = hash.replace(/^#\/?/, "").split("?");
  const [name = "", ...rest] = path.split("/").map(decoded);
  return { name, rest, query: new URLSearchParams(query.join("?")) };
}

/** @param {string} hash @returns {import("./parts.js").View} */
export function viewAt(hash) {
  const { name, rest, query } = parse(hash);
  const [first, ...others] = rest;
  if (name === "") return overview();
  if (name === "fleet") return fleetView(query);
  if (name === "forecast") return forecastView(query);
  if (name === "history") return historyView();
  if (name === "find") return findView();
  if (name === "node" && first) return nodeView(rest.join("/"));
  if (name === "drain" && first) return drainView(rest.join("/"));
  if (name === "roll" && first) return rollView(first);
  if ((name === "job" || name === "volume") && first && others[0]) return namespacedView(name, first, others.join("/"));
  return { resources: [], title: () => "Not found", render: () => notFound("Page", hash, "There is no page at this address.") };
}
