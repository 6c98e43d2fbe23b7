// Opens a job, a volume or a node by its name.

import { h } from "./dom.js";
import { address } from "./links.js";
import { field, form, heading, options, section } from "./parts.js";

/** @param {URLSearchParams} values */
function open(values) {
  const kind = values.get("kind") ?? "job";
  const name = values.get("name")?.trim() ?? "";
  const namespace = values.get("namespace")?.trim() || "default";
  location.hash = kind === "node" ? address(kind, name) : address(kind, namespace, name);
}

/** @returns {import("./parts.js").View} */
export function findView() {
  const render = () => [
    heading("", "Find"),
    section("Open by name", form(open,
      h("div", { class: "fields" },
        field("Kind", h("select", { name: "kind" }, options(["job", "volume", "node"], "job"))),
        field("Name or ID", h("input", { name: "name", required: true })),
        field("Namespace, unless a node", h("input", { name: "namespace", placeholder: "default" }))),
      h("button", { class: "primary" }, "Open"))),
  ];
  return { resources: [], title: () => "Find", render };
}
