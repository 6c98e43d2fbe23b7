// Choosing nodes, and the dry run.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { after, test } from "node:test";
import { drainCommand } from "../page/drain-command.js";
import { audit, launch, open, section, sees } from "./support/browser.js";
import { healthyCluster } from "./support/scenes.js";

const { server, node } = await healthyCluster();
const browser = await launch();
after(() => Promise.all([browser.close(), server.close()]));

test("nodes that are picked by keyboard get one dry run, and a command", async (t) => {
  const page = await open(t, browser, server, "#/fleet?q=web");
  let runs = 0;
  page.on("request", (request) => (runs += Number(request.url().includes("drain/forecast"))));
  await page.getByLabel("web-1, ready").waitFor();
  await page.getByRole("listbox").focus();
  for (const key of ["Space", "ArrowRight", "Space"]) await page.keyboard.press(key);
  await page.getByRole("link", { name: "Forecast 2 nodes" }).press("Enter");
  await sees(page, "would keep every budget", `unmoor drain --deadline 1h ${node("web-1").id} ${node("web-2").id}`);
  await sees(section(page, "Allocations"), /shop\.app/);
  await page.getByRole("button", { name: "Remove web-2" }).waitFor();

  const changed = page.waitForResponse(/changes\?index/);
  await server.drain({ node: node("cache-1").id });
  await changed;
  await audit(page, "forecast");
  assert.equal(runs, 1);
});

test("the form forecasts harm, a roll and a mistake", async (t) => {
  const page = await open(t, browser, server, "#/forecast");
  const run = () => page.getByRole("button", { name: "Run the forecast" }).click();
  await run();
  await sees(page, "Name a node, or give a selector");

  await page.getByLabel("Selector", { exact: true }).fill("class=none");
  await run();
  await sees(section(page, "Result"), "matches no node");

  await page.getByLabel("Selector", { exact: true }).fill("");
  await page.getByLabel("Nodes", { exact: true }).fill("gpu-1");
  await page.getByLabel("Deadline").fill("none");
  await run();
  await sees(page, "2 allocations would be stuck", "--no-deadline");
  await audit(page, "forecast-stuck");

  await page.goto(`${server.address}/ui#/forecast?selector=name%3Dweb-*&whole_datacenter=true&hook=reboot&window=nights&by=meta.rack`);
  await sees(page, "unmoor drain --selector 'name=web-*' --deadline 1h --by meta.rack --hook reboot --window nights --whole-datacenter");
  await sees(section(page, "Order of the nodes"), "web-5");
  await audit(page, "forecast-roll");
});

test("a shell reads the command's words back unchanged", () => {
  const nodes = ["--force", "it's", "a b", "$(echo x)", "`echo x`", "*", "~", "a\nb", "\x1b[201~", "é\u202e'\\", "!!", "#"];
  const query = new URLSearchParams([["deadline", "1h"], ["selector", "-x y"], ...nodes.map((name) => ["node", name])]);
  const command = drainCommand(query);
  assert.doesNotMatch(command, /[\p{Cc}\p{Bidi_Control}]/u);
  const words = execFileSync("bash", ["-c", `unmoor() { printf '%s\\0' "$@"; }; ${command}`], { encoding: "utf8" });
  assert.deepEqual(words.split("\0").slice(0, -1), ["drain", "--selector=-x y", "--deadline", "1h", "--", ...nodes]);
});
