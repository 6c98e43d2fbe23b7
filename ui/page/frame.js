// What surrounds every view: the navigation, and the state of the connection.

import { h } from "./dom.js";
import { connection, isStale, needsToken } from "./live.js";
import { prose } from "./parts.js";
import { parse } from "./router.js";
import { clock, duration, now } from "./time.js";

const TABS = { "": "Overview", fleet: "Fleet", forecast: "Forecast", history: "History", find: "Find" };
const MODES = { standalone: "Standalone", attached: "Attached", nomad: "On Nomad" };

export const focusMain = () => document.querySelector("main")?.focus({ preventScroll: true });

function liveness() {
  if (needsToken()) return null;
  if (isStale()) return h("span", { class: "liveness warn" }, "Stale");
  if (connection.isConnecting) return h("span", { class: "liveness idle" }, "Loading");
  return h("span", { class: "liveness good" }, "Live");
}

/** @param {import("./dom.js").Child} tokenButton */
export function header(tokenButton) {
  const present = parse(location.hash).name;
  const tabs = Object.entries(TABS).map(([name, label]) => h("a", { href: `#/${name}`, "aria-current": name === present && "page" }, label));
  return h("header", {},
    h("button", { class: "skip", type: "button", onclick: focusMain }, "Skip to the content"),
    h("a", { class: "brand", href: "#/" }, h("img", { src: "ui/icon.svg", alt: "", width: 20, height: 20 }), "unmoor"),
    h("nav", { "aria-label": "Views" }, tabs),
    h("div", { class: "session" }, connection.mode && h("span", { class: "muted" }, MODES[connection.mode]), liveness(), tokenButton));
}

export function staleBanner() {
  const { failure, freshAt } = connection;
  if (!failure || !isStale()) return null;
  const lead = freshAt === undefined ? "Not up to date." : ["Stale since ", clock(freshAt), "."];
  // The age is outside the alert, which a screen reader would otherwise repeat every second.
  return h("aside", { class: "stale warn", "aria-label": "Connection" },
    h("p", { role: "alert" }, h("strong", {}, lead), " ", prose(failure.message), ". Trying again."),
    freshAt !== undefined && h("span", { class: "age" }, duration(now() - freshAt), " old"));
}
