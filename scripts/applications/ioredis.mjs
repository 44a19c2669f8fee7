// Cache-aside by hand on ioredis's one connection. It rebuilds a value whose TTL is under a minute.
import Redis from "ioredis";
import { TTL, URL, entries, find, keyOf, serve } from "./serve.mjs";

const redis = new Redis(URL);

serve(redis, {
  async get([id]) {
    const cached = await redis.get(keyOf(id));
    if (cached !== null) {
      const left = await redis.pttl(keyOf(id));
      if (left < 0 || left > 60_000) return JSON.parse(cached);
    }
    const product = await find(id);
    await redis.set(keyOf(id), JSON.stringify(product), "PX", TTL);
    return product;
  },
  get_many: (ids) => redis.mget(ids.map(keyOf)),
  async set_many(ids) {
    const set = ({ key, value, ttl }) => redis.set(key, JSON.stringify(value), "PX", ttl);
    return Promise.all((await entries(ids)).map(set));
  },
});
