// Updates, and a server that goes away.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, request } from "node:http";
import { after, test } from "node:test";
import { audit, launch, open, section, sees } from "./support/browser.js";
import { registerMany, SyntheticNode } from "./support/node.js";
import { healthyCluster, QUIET } from "./support/scenes.js";
import { Server } from "./support/server.js";

const browser = await launch();
after(() => browser.close());

test("an empty cluster fills, and becomes healthy, with no reload", async (t) => {
  const server = await Server.open(QUIET);
  t.after(() => server.close());
  const page = await open(t, browser, server);
  await sees(page, "No nodes yet", "unmoor agent");
  await audit(page, "empty");
  await new SyntheticNode(server, "first").register({});
  await sees(page, "All is well", "1 ready");
  await audit(page, "healthy");
});

test("the page keeps its data while the server is away, and recovers", async (t) => {
  const { server, node } = await healthyCluster();
  t.after(() => server.close());
  const page = await open(t, browser, server);
  await sees(page, "All is well");
  await server.stop();
  await sees(page.getByRole("alert"), /Stale since \d\d:\d\d:\d\d/);
  await sees(page, "Last known", "10 nodes");
  assert.match(await page.title(), /^Stale/);
  await audit(page, "stale");

  await server.start();
  await server.drain({ node: node("gpu-1").id });
  await sees(section(page, "Drains under way"), "gpu-1");
  await page.getByRole("alert").waitFor({ state: "detached" });
});

test("the page is stale while its server cannot follow the cluster", async (t) => {
  const server = await Server.open(QUIET);
  t.after(() => server.close());
  const page = await open(t, browser, server);
  await sees(page, "No nodes yet");
  await page.route(/changes/, (route) => route.fulfill({ json: { Index: 1, Now: new Date().toISOString(), Mode: "nomad", Outage: "Nomad cannot be followed" } }));
  await new SyntheticNode(server, "first").register({});
  await sees(page.getByRole("alert"), "Stale since", "Nomad cannot be followed");
});

test("a server that hangs makes the page stale, and a hidden tab asks nothing", async (t) => {
  const server = await Server.open(QUIET);
  t.after(() => server.close());
  const page = await open(t, browser, server);
  await sees(page, "No nodes yet");
  const setHidden = (/** @type {boolean} */ value) => page.evaluate((hidden) => {
    Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
  }, value);

  await page.waitForRequest(/changes\?index/);
  await Promise.all([page.waitForEvent("requestfailed"), setHidden(true)]);
  // The page's time-outs pass ten times as fast.
  await page.evaluate(() => {
    const timeout = AbortSignal.timeout.bind(AbortSignal);
    AbortSignal.timeout = (milliseconds) => timeout(milliseconds / 10);
  });
  server.process?.kill("SIGSTOP");
  await setHidden(false);
  await sees(page.getByRole("alert"), "Stale since", "does not answer");
  server.process?.kill("SIGCONT");
  await page.getByRole("alert").waitFor({ state: "detached" });
});

test("an update keeps focus, typed text, selection and scroll in a large fleet", async (t) => {
  const server = await Server.open(`${QUIET}[store]\nkind = "memory"\n`);
  t.after(() => server.close());
  const nodes = await registerMany(server, 1200);
  const page = await open(t, browser, server, "#/fleet?by=meta.rack");
  await sees(page, "1,200 nodes");
  const search = page.getByLabel("Search");
  await search.pressSequentially("node-0");
  await search.press("Shift+ArrowLeft");
  await page.evaluate(() => scrollTo(0, 40));
  await server.drain({ node: nodes[7]?.id ?? "" });
  await page.getByLabel("node-00007, drained").waitFor();
  const kept = await search.evaluate((/** @type {HTMLInputElement} */ input) =>
    [input === document.activeElement, input.value, input.selectionStart, input.selectionEnd, scrollY]);
  assert.deepEqual(kept, [true, "node-0", 5, 6, 40]);

  const picture = page.getByRole("listbox");
  assert.ok((await picture.getByRole("option").count()) < 1200, "rows out of sight are not in the document");
  await picture.press("End");
  await picture.press("ArrowUp");
  await sees(page.locator(".footer"), "node-01159");
  await picture.press("Enter");
  await sees(page.getByRole("heading", { level: 1 }), "node-01159");

  await page.goto(`${server.address}/ui#/fleet?q=dc1`);
  await sees(page, "320 of 1,200 nodes");
  await audit(page, "fleet-large");
});

test("the page works under a prefix", async (t) => {
  const server = await Server.open(QUIET);
  t.after(() => server.close());
  const proxy = createServer(({ url = "", headers }, reply) => {
    if (!url.startsWith("/ops/")) return void reply.writeHead(404).end();
    request(server.address + url.slice("/ops".length), { headers }, (answer) => answer.pipe(reply.writeHead(answer.statusCode ?? 502, answer.headers)))
      .on("error", () => reply.destroy())
      .end();
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  t.after(() => proxy.close().closeAllConnections());
  const { port } = /** @type {import("node:net").AddressInfo} */ (proxy.address());
  await sees(await open(t, browser, { address: `http://127.0.0.1:${port}/ops` }), "No nodes yet");
});
