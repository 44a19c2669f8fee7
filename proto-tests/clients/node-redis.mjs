// node-redis with default settings. Started by ./run.
import assert from "node:assert/strict";
import { EventEmitter, once } from "node:events";
import { createClient, WatchError } from "redis";
import { address, readsThrough, row, sharesConnections } from "./common.mjs";

const connect = () => createClient({ socket: { ...address } }).connect();

async function pipelines(client) {
  const numbers = [...Array(100).keys()];
  const pipeline = client.multi();
  for (const n of numbers) pipeline.incrBy(`node:piped:${n}`, n);
  const replies = await pipeline.get(`product:${row + 50}`).get("node:piped:7").execAsPipeline();
  assert.deepEqual(replies.slice(0, 100), numbers);
  assert.equal(JSON.parse(replies[100]).id, row + 50);
  assert.equal(replies[101], "7");
}

async function transacts(client, rival) {
  await client.watch("{node}:a");
  assert.deepEqual(await client.multi().incr("{node}:a").incrBy("{node}:b", 2).exec(), [1, 2]);

  await client.watch("{node}:a");
  await rival.set("{node}:a", "rival");
  await assert.rejects(client.multi().set("{node}:a", "lost").exec(), WatchError);
  assert.equal(await client.get("{node}:a"), "rival");
}

async function subscribes(subscriber, publisher) {
  const inbox = new EventEmitter();
  await subscriber.subscribe("node:news", (...message) => inbox.emit("message", ...message));
  const message = once(inbox, "message");
  await publisher.publish("node:news", "hello");
  assert.deepEqual(await message, ["hello", "node:news"]);
}

await sharesConnections(connect);
const [client, other] = await Promise.all([connect(), connect()]);
await readsThrough(client);
await pipelines(client);
await transacts(client, other);
await subscribes(client, other);
await Promise.all([client.close(), other.close()]);
