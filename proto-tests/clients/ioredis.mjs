// ioredis with default settings. Started by ./run.
import assert from "node:assert/strict";
import { once } from "node:events";
import { Redis } from "ioredis";
import { address, readsThrough, row, sharesConnections } from "./common.mjs";

// It would otherwise log an error and reconnect, which hides the fault.
const connect = () => new Redis(address).on("error", assert.ifError).on("reconnecting", assert.fail);

async function pipelines(client) {
  const numbers = [...Array(100).keys()];
  const pipeline = client.pipeline();
  for (const n of numbers) pipeline.incrby(`io:piped:${n}`, n);
  const results = await pipeline.get(`product:${row + 50}`).get("io:piped:7").exec();
  const replies = results.map(([error, reply]) => error ?? reply);
  assert.deepEqual(replies.slice(0, 100), numbers);
  assert.equal(JSON.parse(replies[100]).id, row + 50);
  assert.equal(replies[101], "7");
}

async function transacts(client, rival) {
  await client.watch("{io}:a");
  const results = await client.multi().incr("{io}:a").incrby("{io}:b", 2).exec();
  assert.deepEqual(results, [[null, 1], [null, 2]]);

  await client.watch("{io}:a");
  await rival.set("{io}:a", "rival");
  assert.equal(await client.multi().set("{io}:a", "lost").exec(), null);
  assert.equal(await client.get("{io}:a"), "rival");
}

async function subscribes(subscriber, publisher) {
  await subscriber.subscribe("io:news");
  const message = once(subscriber, "message");
  await publisher.publish("io:news", "hello");
  assert.deepEqual(await message, ["io:news", "hello"]);
}

await sharesConnections(connect);
const [client, other] = [connect(), connect()];
await readsThrough(client);
await pipelines(client);
await transacts(client, other);
await subscribes(client, other);
await Promise.all([client.quit(), other.quit()]);
