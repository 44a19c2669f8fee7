-- KEYS: the members, the round's timer. ARGV: a member's id; its record, with the share that it
-- wants; the least share that it takes; the most that all shares may come to; its routes, or ''.
-- Gives its share, the totals of the others, and whether it was listed already.
local ROUND_MS, ROUNDS_TO_LIVE = 1000, 4
local SUMMED = {'count', 'sharing', 'base', 'excess', 'share', 'probing'}

local function decode(text)
  local is_json, record = pcall(cjson.decode, text or '')
  return is_json and type(record) == 'table' and record or {}
end

local function number(value)
  value = tonumber(value)
  return value and value >= 0 and value < 1e12 and value or 0
end

local function add(totals, record, sign)
  for _, name in ipairs(SUMMED) do
    totals[name] = math.max(0, number(totals[name]) + sign * number(record[name]))
  end
end

-- Time is counted in rounds, so that no member expires while Redis is away.
local function begin_round(round)
  local fields, totals, kept, count = redis.call('HGETALL', KEYS[1]), {round = round}, {}, 0
  local stored = {}
  for at = 1, #fields, 2 do stored[fields[at]] = fields[at + 1] end
  for field, text in pairs(stored) do
    local record = field:sub(1, 7) == 'member:' and decode(text) or {}
    if record.count == 1 and math.abs(round - number(record.round)) <= ROUNDS_TO_LIVE then
      local routes = 'routes:' .. tostring(record.routes)
      add(totals, record, 1)
      kept[field], kept[routes] = text, stored[routes]
    end
  end
  for _ in pairs(kept) do count = count + 1 end
  if count + 1 < #fields / 2 then
    redis.call('DEL', KEYS[1])
    for field, text in pairs(kept) do redis.call('HSET', KEYS[1], field, text) end
  end
  return totals
end

local totals = decode(redis.call('HGET', KEYS[1], 'totals'))
if redis.call('SET', KEYS[2], '', 'NX', 'PX', ROUND_MS) then
  totals = begin_round(number(totals.round) + 1)
end
local field, record = 'member:' .. ARGV[1], cjson.decode(ARGV[2])
local was_listed = redis.call('HGET', KEYS[1], field)
add(totals, decode(was_listed), -1)
local others = cjson.encode(totals)
record.round = number(totals.round)
record.share = math.max(tonumber(ARGV[3]), math.min(record.share, ARGV[4] - totals.share))
add(totals, record, 1)
redis.call('HSET', KEYS[1], field, cjson.encode(record), 'totals', cjson.encode(totals))
local routes = 'routes:' .. record.routes
if ARGV[5] ~= '' then redis.call('HSET', KEYS[1], routes, ARGV[5]) end
return {tostring(record.share), others, was_listed and 1 or 0}
