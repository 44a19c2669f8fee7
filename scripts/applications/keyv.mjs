// keyv with @keyv/redis.
import KeyvRedis from "@keyv/redis";
import Keyv from "keyv";
import { TTL, URL, entries, find, keyOf, serve } from "./serve.mjs";

const cache = new Keyv(new KeyvRedis(URL));

serve(cache, {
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
  set_many: async (ids) => cache.setMany(await entries(ids)),
});
