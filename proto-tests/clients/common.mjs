// The checks that read the same in ioredis and node-redis.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { setTimeout } from "node:timers/promises";

export const address = { host: "127.0.0.1", port: Number(process.env.SIDECAR_PORT) };
export const row = Number(process.env.ROW);

function redisConnections() {
  let total = 0;
  for (const port of process.env.REDIS_PORTS.split(" ")) {
    const info = execFileSync(process.env.REDIS_CLI, ["-h", address.host, "-p", port, "info"]);
    total += /connected_clients:(\d+)/.exec(info)[1] - 1;
  }
  return total;
}

export async function sharesConnections(connect) {
  const clients = await Promise.all(Array.from({ length: 30 }, connect));
  for (const [n, client] of clients.entries()) {
    assert.equal(await client.incr(`shared:${row}:${n}`), 1);
  }
  const connections = redisConnections();
  assert.ok(connections < 20, `30 clients hold ${connections} Redis connections`);
  await Promise.all(clients.map((client) => client.quit()));
}

export async function readsThrough(client) {
  const key = `product:${row}`;
  assert.equal(await client.exists(key), 0);
  assert.deepEqual(JSON.parse(await client.get(key)), { id: row, name: `product ${row}` });
  // The reply may come before the fill.
  while (!(await client.exists(key))) await setTimeout(10);
  // Only a hit can return what Postgres does not hold.
  await client.set(key, "cached");
  assert.equal(await client.get(key), "cached");
  assert.equal(await client.get("product:999"), null);
}
