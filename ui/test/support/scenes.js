// Clusters in the states that the page must show.

import { SyntheticNode } from "./node.js";
import { Server, until } from "./server.js";

/** Nodes send no heartbeats, so none may be missed. */
export const QUIET = '[heartbeat]\nmin_ttl = "1h"\nfailover_ttl = "1h"\n';

const hourFromNow = (/** @type {number} */ hours) => `${new Date(Date.now() + hours * 3_600_000).toISOString().slice(11, 13)}:00`;

const MAINTENANCE = `
[hooks.reboot]
command = ["sh", "-c", '''
echo "Rebooting $UNMOOR_NODE_NAME"
[ "$UNMOOR_NODE_NAME" != web-3 ] || { echo "ssh: connect to host web-3 port 22: Connection refused"; exit 255; }''']
[windows.nights]
from = "${hourFromNow(4)}"
to = "${hourFromNow(8)}"
time_zone = "UTC"
`;

const ONE_WRITER = { AccessMode: "single-node-writer", AttachmentMode: "file-system" };

/**
 * Runs a service, and waits until it is healthy.
 * @param {Server} server @param {string} id
 * @param {{ count: number, nodeClass?: string, volume?: string, namespace?: string }} options
 */
export async function runJob(server, id, { count, nodeClass, volume, namespace = "default" }) {
  const query = `namespace=${namespace}`;
  const path = encodeURIComponent;
  if (volume) {
    const spec = { ID: volume, Name: volume, ExternalID: volume, PluginID: "disks", RequestedCapabilities: [ONE_WRITER] };
    await server.put(`volume/csi/${path(volume)}?${query}`, { Volumes: [spec] });
  }
  const group = {
    Name: "app",
    Count: count,
    Migrate: { MaxParallel: 1, MinHealthyTime: 0 },
    Update: { MinHealthyTime: 0 },
    Constraints: nodeClass ? [{ LTarget: "${node.class}", Operand: "=", RTarget: nodeClass }] : [],
    Volumes: volume ? { data: { Name: "data", Type: "csi", Source: volume, ...ONE_WRITER } } : {},
    Tasks: [{ Name: "main", Driver: "raw_exec", Config: { command: "true" } }],
  };
  await server.put(`jobs?${query}`, { Job: { ID: id, Name: id, Type: "service", Datacenters: ["*"], TaskGroups: [group] } });
  await until(`${id} to be healthy`, async () => {
    /** @type {Api.Work} */
    const work = await server.get(`unmoor/work?job=${path(id)}&${query}`);
    return work.Groups[0]?.Healthy === count;
  });
}

/** Ten nodes and three jobs, all healthy. */
export async function healthyCluster() {
  const server = await Server.open(QUIET + MAINTENANCE);
  /** @type {Map<string, SyntheticNode>} */
  const nodes = new Map();
  for (const [NodeClass, size] of Object.entries({ web: 5, db: 2, cache: 2, gpu: 1 })) {
    for (let number = 1; number <= size; number += 1) {
      const node = new SyntheticNode(server, `${NodeClass}-${number}`);
      await node.register({ NodeClass, Datacenter: NodeClass === "web" ? "fra1" : "ams1", Meta: { rack: `r${Math.ceil(number / 2)}` } });
      nodes.set(node.name, node.serve());
    }
  }
  await Promise.all([
    runJob(server, "shop", { count: 10, nodeClass: "web" }),
    runJob(server, "ledger", { count: 1, nodeClass: "db", volume: "ledger-data" }),
    runJob(server, "render", { count: 2, nodeClass: "gpu" }),
  ]);
  const node = (/** @type {string} */ name) => /** @type {SyntheticNode} */ (nodes.get(name));
  return { server, node };
}

/** An outage behind a failing unmount, a drain with no room, a roll whose hook has failed, and one that awaits its window. */
export async function troubledCluster() {
  const { server, node } = await healthyCluster();
  const [holder] = await server.get("job/ledger/allocations");
  const database = node(holder.NodeName);
  database.unmountError = "the disk is busy";
  for (let number = 1; number <= 5; number += 1) node(`web-${number}`).startMs = 200;
  await server.drain({ node: database.id, deadline: "1h", reason: "replace a disk" });
  await server.drain({ node: node("gpu-1").id, deadline: "2h" });
  const pausedRoll = await server.drain({ selector: "class=web", whole_datacenter: "true", hook: "reboot", by: "meta.rack", deadline: "1h", reason: "new kernel" });
  const waitingRoll = await server.drain({ selector: "class=cache", hook: "reboot", window: "nights" });
  await until("the roll to pause", async () => (await server.get(`unmoor/fleet/${pausedRoll}`)).Status === "paused");
  await until("the outage", async () => (await server.get("unmoor/status")).Troubles[0]?.Severity === "critical");
  return { server, node, database, pausedRoll, waitingRoll };
}
