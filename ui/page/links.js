// The page's own addresses, and links to them.

import { h } from "./dom.js";
import { shortId } from "./text.js";

/** @param {...string} segments */
export const address = (...segments) => `#/${segments.map(encodeURIComponent).join("/")}`;

/** @param {string} view @param {import("./api.js").Query | string[][]} query Empty values are left out. */
export function addressWith(view, query) {
  const given = new URLSearchParams([...new URLSearchParams(query)].filter(([, value]) => value));
  return given.size ? `#/${view}?${given}` : `#/${view}`;
}

/** @param {string} href @param {string} name */
export const link = (href, name) => h("a", { href }, h("bdi", {}, name));

/** @param {Api.Namespaced} record */
export const qualified = ({ Namespace, ID }) => (Namespace === "default" ? ID : `${Namespace}/${ID}`);

/** @param {Api.NodeRef} node */
export const nodeLink = (node) => link(address("node", node.ID), node.Name || node.ID);

/** @param {Api.Namespaced} job */
export const jobLink = (job, name = qualified(job)) => link(address("job", job.Namespace, job.ID), name);

/** @param {Api.Namespaced} volume */
const volumeLink = (volume) => link(address("volume", volume.Namespace, volume.ID), qualified(volume));

/** @param {string} id */
export const rollLink = (id) => link(address("roll", id), shortId(id));

/** Links to all that these are about, each once. @param {...(Api.Links | null)} subjects */
export function related(...subjects) {
  /** @type {Map<unknown, import("./dom.js").Description>} */
  const links = new Map();
  /** @param {string} kind @param {import("./dom.js").Description} anchor */
  const add = (kind, anchor) => links.set(anchor.props.href, h("span", { key: anchor.props.href }, kind, " ", anchor));
  for (const subject of subjects) {
    if (subject?.Node) add("node", nodeLink(subject.Node));
    if (subject?.Job) add("job", jobLink(subject.Job));
    if (subject?.Volume) add("volume", volumeLink(subject.Volume));
    if (subject?.FleetDrain) add("roll", rollLink(subject.FleetDrain));
  }
  links.delete(location.hash);
  return links.size > 0 && h("p", { class: "related" }, [...links.values()]);
}
