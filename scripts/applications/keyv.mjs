// keyv with @keyv/redis. driver.py has the protocol.
import { connect } from "node:net";
import { createInterface } from "node:readline";
import { json } from "node:stream/consumers";
import KeyvRedis from "@keyv/redis";
import Keyv from "keyv";

const TTL = 300_000;
const cache = new Keyv(new KeyvRedis(`redis://127.0.0.1:${process.env.CACHE_PORT}`));
// keyv emits its failures and goes on.
const errors = [];
cache.on("error", (error) => errors.push(String(error)));

const keyOf = (id) => `product:${id}`;

function find(id) {
  const database = connect(process.env.DATABASE_PORT, "127.0.0.1");
  database.write(`${id}\n`);
  return json(database);
}

const actions = {
  // keyv has no call that does both.
  async get([id]) {
    let product = await cache.get(keyOf(id));
    if (product === undefined) {
      product = await find(id);
      await cache.set(keyOf(id), product, TTL);
    }
    return product;
  },
  get_many: (ids) => cache.getMany(ids.map(keyOf)),
  async set_many(ids) {
    const entries = ids.map(async (id) => ({ key: keyOf(id), value: await find(id), ttl: TTL }));
    return cache.setMany(await Promise.all(entries));
  },
};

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
