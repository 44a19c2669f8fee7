// cache-manager, which rebuilds a value in the background once it has a minute left.
import { createKeyv } from "@keyv/redis";
import { createCache } from "cache-manager";
import { TTL, URL, entries, find, keyOf, serve } from "./serve.mjs";

const store = createKeyv(URL);
const cache = createCache({ stores: [store], ttl: TTL, refreshThreshold: 60_000 });

serve(store, {
  get: ([id]) => cache.wrap(keyOf(id), () => find(id)),
  get_many: (ids) => cache.mget(ids.map(keyOf)),
  set_many: async (ids) => cache.mset(await entries(ids)),
});
