// What the Node applications share. driver.py has the protocol.
import { connect } from "node:net";
import { createInterface } from "node:readline";
import { json } from "node:stream/consumers";

export const TTL = 300_000;
export const URL = `redis://127.0.0.1:${process.env.CACHE_PORT}`;
export const keyOf = (id) => `product:${id}`;

export function find(id) {
  const database = connect(process.env.DATABASE_PORT, "127.0.0.1");
  database.write(`${id}\n`);
  return json(database);
}

export const entries = (ids) =>
  Promise.all(ids.map(async (id) => ({ key: keyOf(id), value: await find(id), ttl: TTL })));

// `emitter` tells of the failures that its library hides.
export function serve(emitter, actions) {
  const errors = [];
  emitter.on("error", (error) => errors.push(String(error)));
  async function answer(tag, action, ids) {
    const earlier = errors.length;
    try {
      const value = await actions[action](ids);
      return { tag, value, hidden: errors[earlier] };
    } catch (error) {
      return { tag, error: String(error) };
    }
  }
  createInterface({ input: process.stdin })
    .on("line", async (line) => console.log(JSON.stringify(await answer(...JSON.parse(line)))))
    .on("close", () => process.exit());
}
