// The `unmoor drain` command that does what a forecast has shown.

import { shellWord } from "./text.js";

/** @param {URLSearchParams} query That of the forecast. */
export function drainCommand(query) {
  const words = ["unmoor", "drain"];
  for (const name of ["selector", "deadline", "max_nodes", "by", "hook", "window"]) {
    const value = query.get(name);
    if (!value) continue;
    const flag = `--${name.replace("_", "-")}`;
    if (value.startsWith("-")) words.push(`${flag}=${value}`);
    else words.push(flag, value);
  }
  if (!query.get("deadline")) words.push("--no-deadline");
  if (query.get("whole_datacenter") === "true") words.push("--whole-datacenter");
  const nodes = query.getAll("node");
  if (nodes.some((node) => node.startsWith("-"))) words.push("--");
  return [...words, ...nodes].map(shellWord).join(" ");
}
