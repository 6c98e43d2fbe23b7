// Each screen, on a cluster with every kind of trouble.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { audit, copied, launch, open, section, sees } from "./support/browser.js";
import { troubledCluster } from "./support/scenes.js";

const { server, node, database, pausedRoll, waitingRoll } = await troubledCluster();
const browser = await launch();
after(() => Promise.all([browser.close(), server.close()]));

test("the first screen leads with the outage, its cause and its fix", async (t) => {
  const page = await open(t, browser, server);
  await sees(page.getByRole("heading", { level: 1 }), "1 critical");
  const urgent = section(page, "Needs attention");
  const first = urgent.getByRole("listitem").first();
  await sees(first, "critical", "0 of 1", "the disk is busy");
  await sees(section(page, "Drains under way"), "gpu-1", database.name);
  await sees(section(page, "Rolls under way"), "paused", "2 of 5 nodes done");
  assert.equal(await urgent.getByText("the disk is busy").count(), 1, "a cause is spelt out once");
  await audit(page, "overview");

  const resume = urgent.locator(".command", { hasText: "fleet resume" });
  await resume.getByRole("button").click();
  await sees(resume, "Copied");
  assert.equal(await copied(page), await resume.locator("code").textContent());

  await first.getByRole("link", { name: "ledger", exact: true }).click();
  await sees(page.getByRole("heading", { level: 1 }), "ledger");
});

test("a drain shows its deadline, what is left and the floor", async (t) => {
  const page = await open(t, browser, server, `#/drain/${node("gpu-1").id}`);
  await sees(section(page, "Progress"), "2 allocations", /in 1h 5\dm/, "Not safe");
  await sees(section(page, "Healthy against the floor"), "render.app", "2 of 2");
  await sees(section(page, "Waiting for"), /render\.app\[\d\]/);
  await audit(page, "drain");
});

test("a paused roll shows its moves and the output of its hooks", async (t) => {
  const page = await open(t, browser, server, `#/roll/${pausedRoll}`);
  await sees(section(page, "Needs attention"), "web-3", `unmoor fleet resume ${pausedRoll.slice(0, 8)}`);
  await sees(section(page, "Moves"), /shop\.app\[\d\]/, "web-1");
  await sees(section(page, "History"), "new kernel");
  await sees(page.locator("pre"), "Connection refused");
  await audit(page, "roll-paused");
  await page.locator("summary", { hasText: "web-1" }).click();
  await sees(page.locator("pre"), "Rebooting web-1");
});

test("a roll outside its window says when that opens", async (t) => {
  const page = await open(t, browser, server, `#/roll/${waitingRoll}`);
  await sees(section(page, "Waiting for"), "nights", /in [234]h/);
  await audit(page, "roll-waiting");
});

test("a node, a job and a volume each show the chain of causes", async (t) => {
  const page = await open(t, browser, server, `#/node/${database.id}`);
  await sees(section(page, "Waiting for"), "the disk is busy");
  await sees(section(page, "History"), "replace a disk");
  await audit(page, "node");

  await page.goto(`${server.address}/ui#/job/default/ledger`);
  await sees(section(page, "Waiting for"), "because of", "the disk is busy");
  await sees(section(page, "Healthy against the floor"), "0 of 1");
  await audit(page, "job");

  await page.getByRole("link", { name: "ledger-data" }).first().click();
  await sees(page.getByRole("heading", { level: 1 }), "ledger-data");
  await sees(section(page, "Waiting for"), "the disk is busy");
  await audit(page, "volume");
});

test("the fleet is grouped and searched, and its address keeps both", async (t) => {
  const page = await open(t, browser, server, "#/fleet");
  const cells = page.getByRole("listbox").getByRole("option");
  await cells.and(page.getByLabel("gpu-1, draining, ams1")).waitFor();
  assert.equal(await cells.count(), 10);
  await audit(page, "fleet");

  await page.getByLabel("Group by").selectOption("meta.rack");
  await page.getByLabel("Search").fill("web r2");
  await sees(page, "2 of 10 nodes");
  await page.reload();
  await page.getByRole("button", { name: "1 failed" }).click();
  await sees(page, "1 of 10 nodes");
  await page.getByLabel("web-3, failed, r2").click();
  await sees(page.getByRole("heading", { level: 1 }), "web-3");
});

test("the history lists who did what", async (t) => {
  const page = await open(t, browser, server, "#/history");
  await sees(section(page, "Who did what"), "new kernel", "replace a disk");
  await audit(page, "history");
});

test("an address of nothing says so", async (t) => {
  const page = await open(t, browser, server);
  for (const hash of ["#/nowhere", "#/job/default/%zz", "#/volume/default/none", "#/roll/ffffffff", "#/drain/none", "#/node/none"]) {
    await page.getByRole("link", { name: "Find", exact: true }).click();
    await section(page, "Open by name").waitFor();
    await page.goto(`${server.address}/ui${hash}`);
    await section(page, "Not found").waitFor();
  }
  await audit(page, "not-found");
});
