-- Reads and writes a key's build record. Every script that starts with this takes as KEYS some
-- keys, the lease of each and the record of each. Its first ARGV are an id for any new record, and
-- the route's `hold` and `build_timeout` in ms.
--
-- A record is JSON. Each `_until` is a time by Redis's clock, and counts as 0 once it has passed.
--   fresh      misses since the last change that no fill has answered
--   stale      those from before a change
--   older      stale misses from before the previous change; they expire first
--   uncounted  there may be one more such miss
--   suspect    and it may be from before a change
--   changed    a follower may not have heard of the last change
--   cap        the value must expire by then
--   replace    a reader is rebuilding the value early, and may overwrite it with NX
--   refreshed  no other reader need do so
local count, hold, build_timeout = #KEYS / 3, tonumber(ARGV[2]), tonumber(ARGV[3])
local deadlines = {'fresh_until', 'stale_until', 'older_until', 'uncounted_until',
  'suspect_until', 'changed_until', 'cap_until', 'replace_until', 'refreshed_until'}
local zeroed = {__index = {fresh = 0, stale = 0, older = 0, fresh_until = 0, stale_until = 0,
  older_until = 0, uncounted_until = 0, suspect_until = 0, changed_until = 0, cap_until = 0,
  replace_until = 0, refreshed_until = 0}}
-- One call may name a key twice, so what it writes takes the place of what it first found.
local now, found
local written = {}

local function read_record(at)
  if not now then
    local time = redis.call('TIME')
    now = time[1] * 1000 + math.floor(time[2] / 1000)
    found = redis.call('MGET', unpack(KEYS, 2 * count + 1))
  end
  local text = written[KEYS[at]] or found[at]
  local record = setmetatable(text and cjson.decode(text) or {id = ARGV[1]}, zeroed)
  if not text then return record end
  if record.older > 0 and record.older_until <= now then
    -- Or a nil that no fill follows would stay open for as long as the key kept changing.
    record.suspect_until = math.max(record.suspect_until, record.older_until + hold)
    record.uncounted_until = math.max(record.uncounted_until, record.older_until + hold)
    record.stale, record.older = record.stale - record.older, nil
  end
  if record.stale > 0 and record.stale_until <= now then
    -- Their fills may have come, and been taken for those of later misses.
    record.uncounted_until = math.max(record.uncounted_until, record.stale_until + hold)
    record.stale = nil
  end
  if record.fresh_until <= now then record.fresh = nil end
  for at = 1, #deadlines do
    if record[deadlines[at]] <= now then record[deadlines[at]] = nil end
  end
  return record
end

local function write_record(at, record)
  local last = 0
  for at = 1, #deadlines do
    local deadline = record[deadlines[at]]
    if deadline > last then last = deadline end
  end
  if last > 0 then
    written[KEYS[at]] = cjson.encode(record)
    redis.call('SET', KEYS[2 * count + at], written[KEYS[at]], 'PXAT', last)
  end
end

local function add_stale(record, misses, deadline)
  if record.stale > 0 and record.older == 0 then
    record.older, record.older_until = record.stale, record.stale_until
  end
  record.stale, record.stale_until = record.stale + misses, math.max(record.stale_until, deadline)
end

-- The sidecar's own open misses: the record that holds them, how many it holds, and how many no
-- record does. A change may have been lost along with them, so any that are missing count as stale.
local function add_lost_misses(record, id, recorded, unrecorded)
  local lost = unrecorded + (record.id == id and 0 or recorded)
  if lost > 0 then add_stale(record, lost, now + build_timeout) end
end

