// BullMQ with default settings: scripts, blocking pops and blocking stream reads. Started by ./run.
import assert from "node:assert/strict";
import { Queue, QueueEvents, Worker } from "bullmq";
import { address } from "./common.mjs";

// The hash tag keeps a queue's keys in one slot, as BullMQ asks of any cluster.
const name = "{doubling}";
const options = { connection: address };

async function double(job) {
  if (job.name === "flaky" && job.attemptsMade === 0) throw new Error("first attempt");
  return job.data * 2;
}

const queue = new Queue(name, options);
const events = new QueueEvents(name, options);
const worker = new Worker(name, double, options);
const parts = [queue, events, worker];
for (const part of parts) part.on("error", assert.ifError);
await Promise.all(parts.map((part) => part.waitUntilReady()));

const numbers = Array.from({ length: 20 }, (_, n) => n + 1);
const jobs = [
  ...(await queue.addBulk(numbers.map((data) => ({ name: "plain", data })))),
  await queue.add("delayed", 21, { delay: 200 }),
  await queue.add("flaky", 22, { attempts: 2 }),
];
const results = await Promise.all(jobs.map((job) => job.waitUntilFinished(events)));
assert.deepEqual(results, [...numbers, 21, 22].map((n) => n * 2));
assert.equal(await queue.getCompletedCount(), 22);
await Promise.all(parts.map((part) => part.close()));
