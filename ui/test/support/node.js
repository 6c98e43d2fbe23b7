// A synthetic node, which speaks the node protocol and runs nothing.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

/** @typedef {{ Datacenter?: string, NodeClass?: string, Meta?: Record<string, string>, Problem?: string }} Profile */

export class SyntheticNode {
  id = randomUUID();
  /** While this is set, each unmount fails with it. */
  unmountError = "";
  /** How long an allocation takes to start. */
  startMs = 0;
  #secret = randomUUID();
  #server;

  /** @param {import("./server.js").Server} server @param {string} name */
  constructor(server, name) {
    this.#server = server;
    this.name = name;
  }

  /** Registers a node that then stays silent. @param {Profile} profile */
  async register(profile, joinToken = "") {
    const plugin = { ID: "disks", Type: "node", Healthy: true, ExternalNodeID: this.id, ControllerRequired: false, Capabilities: [] };
    const body = { Name: this.name, Datacenter: "dc1", SecretID: this.#secret, CPU: 8000, MemoryMB: 16384, CSIPlugins: [plugin], ...profile };
    await this.#call("PUT", "", body, joinToken ? { "X-Unmoor-Join-Token": joinToken } : {});
    await this.#call("PUT", "/allocations", []);
    return this;
  }

  /** Runs allocations and answers storage calls until the server is closed. */
  serve() {
    /** @type {Map<string, string>} */
    const reported = new Map();
    let index = "0";
    void this.#repeat(async () => {
      const listed = await this.#call("GET", `/allocations?index=${index}`);
      for (const alloc of listed.json) {
        if (reported.get(alloc.ID) === alloc.DesiredStatus) continue;
        await this.#carryOut(alloc);
        reported.set(alloc.ID, alloc.DesiredStatus);
      }
      index = listed.index ?? "0";
    });
    void this.#repeat(async () => {
      for (const call of (await this.#call("GET", "/calls")).json) {
        await this.#call("PUT", `/calls/${call.ID}`, { Code: this.unmountError ? "UNAVAILABLE" : "OK", Message: this.unmountError });
      }
    });
    return this;
  }

  /** @param {{ ID: string, DesiredStatus: string, Volumes?: { ID: string }[] }} alloc */
  async #carryOut({ ID, DesiredStatus, Volumes }) {
    if (DesiredStatus !== "run") return this.#call("PUT", "/allocations", [{ ID, ClientStatus: "complete" }]);
    for (const volume of Volumes ?? []) await this.#call("PUT", "/claims", { AllocID: ID, VolumeID: volume.ID });
    await sleep(this.startMs);
    return this.#call("PUT", "/allocations", [{ ID, ClientStatus: "running", Healthy: true }]);
  }

  /** A failure is tried again, since tests restart the server and keep claims waiting. @param {() => Promise<void>} step */
  async #repeat(step) {
    while (!this.#server.signal.aborted) await step().catch(() => sleep(300));
  }

  /** @param {string} method @param {string} path @param {unknown} [body] @param {Record<string, string>} [headers] */
  #call(method, path, body, headers) {
    return this.#server.request(method, `unmoor/node/${this.id}${path}`, body, { "X-Nomad-Token": this.#secret, ...headers });
  }
}

/** Registers many silent nodes, in racks of 40. @param {import("./server.js").Server} server @param {number} total */
export async function registerMany(server, total) {
  const nodes = Array.from({ length: total }, (_, at) => new SyntheticNode(server, `node-${String(at).padStart(5, "0")}`));
  const queue = nodes.entries();
  await Promise.all(Array.from({ length: 32 }, async () => {
    for (const [at, node] of queue) {
      const rack = Math.floor(at / 40);
      await node.register({ Datacenter: `dc${1 + (rack % 4)}`, NodeClass: "web", Meta: { rack: `r${String(rack).padStart(3, "0")}` } });
    }
  }));
  return nodes;
}
