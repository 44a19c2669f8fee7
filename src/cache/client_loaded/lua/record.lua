-- Reads and writes a key's build record. Every script that starts with this takes as KEYS some
-- keys, the lease of each and the record of each. Its first ARGV are the route's type, its
-- `build_timeout` in ms, and 1 if it is strict. Each key's own arguments follow.
--
-- A record is JSON, in format 2. Times are in ms by Redis's clock.
--   id, last        when it was made, and when it last took a miss or a write
--   fresh_misses    the open misses since the last change, counted by when they expire
--   stale_misses    those from before a change
--   missed_until    a sidecar may think that a miss is open, and must find the record that held it
--   changed_until   some sidecar may not have heard of the last change; `aged_for` is the same
--   refreshed_until one reader has been told to rebuild the value early; see `is_refreshing`
--   cap_until       the value must expire by then; `expires` is when its writer meant it to
--   value, old      digests of the value, and of those that were replaced or deleted
-- judge.lua explains the rest.
local count, wanted, build_timeout = #KEYS / 3, ARGV[1], tonumber(ARGV[2])
local is_strict, FIRST_ENTRY = ARGV[3] == '1', 4
-- A hit from just before a cap ended may be written back for this long. As in recent_changes.rs.
local AFTER_CAP = math.max(3000, math.floor(build_timeout / 2))
local zeroed = {__index = {missed_until = 0, changed_until = 0, aged_for = 0, refreshed_until = 0,
  cap_until = 0, drops = 0, extra_caps = 0}}
-- One call may name a key twice, so what it writes takes the place of what it first found.
local now, stamp, found
local written = {}

-- Gives the key's value and type. A hash's value is the reply to HGETALL in RESP2.
local function read_value(key)
  local value = redis.pcall('GET', key)
  if type(value) ~= 'table' then return value, value and 'string' end
  local parts = wanted ~= 'string' and redis.pcall('HGETALL', key)
  if not parts or parts.err then return '', 'other' end
  for at, part in ipairs(parts) do parts[at] = '$' .. #part .. '\r\n' .. part .. '\r\n' end
  return '*' .. #parts .. '\r\n' .. table.concat(parts), 'hash'
end

-- Gives nothing if the key holds no value of the route's, and otherwise its type too.
local function digest_of(key)
  local value, held = read_value(key)
  if not value or held ~= wanted and wanted ~= 'any' then return nil end
  return held == 'other' and stamp or string.sub(redis.sha1hex(value), 1, 16), held
end

local function total(misses)
  local sum = 0
  for _, number in pairs(misses) do sum = sum + number end
  return sum
end

-- The deadline is rounded up, so that a record stays small however many misses it holds.
local function open_misses(record, kind, number, life)
  local step = math.ceil(life / 32)
  local deadline = math.ceil((now + life) / step) * step
  local name = string.format('%.0f', deadline)
  record[kind][name] = (record[kind][name] or 0) + number
  record.missed_until = math.max(record.missed_until, deadline)
end

-- Format 1 counts misses in fields of its own, which stay as they are. Here they all count as stale.
local function total_in_format_1(record)
  local function while_open(number, deadline) return (deadline or 0) > now and number or 0 end
  return while_open(record.fresh, record.fresh_until) + while_open(record.stale, record.stale_until)
    + while_open(1, record.uncounted_until)
end

local function age_misses(record)
  for deadline, number in pairs(record.fresh_misses) do
    record.stale_misses[deadline] = (record.stale_misses[deadline] or 0) + number
  end
  record.fresh_misses, record.aged_for, record.value, record.voted = {}, record.changed_until, nil, nil
end

local function read_record(at)
  if not now then
    local time = redis.call('TIME')
    now, stamp = time[1] * 1000 + math.floor(time[2] / 1000), string.format('%s%06d', time[1], time[2])
    found = redis.call('MGET', unpack(KEYS, 2 * count + 1))
  end
  local text = written[KEYS[at]] or found[at]
  local record = setmetatable(text and cjson.decode(text) or {id = stamp}, zeroed)
  for _, name in ipairs({'fresh_misses', 'stale_misses'}) do
    record[name] = record[name] or {}
    for deadline in pairs(record[name]) do
      if tonumber(deadline) <= now then record[name][deadline] = nil end
    end
  end
  -- A leader that writes format 1 has recorded a change, and knows nothing of these misses.
  if record.changed_until > record.aged_for then age_misses(record) end
  if record.expires and record.cap_until <= now then
    record.old, record.value, record.expires = {record.value}, nil, nil
  end
  return record
end

local function write_record(at, record)
  local last = math.max(record.missed_until, record.changed_until, record.refreshed_until,
    record.fresh_until or 0, record.stale_until or 0, record.cap_until + (record.is_rewritten and AFTER_CAP or 0))
  for _, name in ipairs({'fresh_misses', 'stale_misses'}) do
    if not next(record[name]) then record[name] = nil end
  end
  record.format = 2
  written[KEYS[at]] = cjson.encode(record)
  if last > now then
    redis.call('SET', KEYS[2 * count + at], written[KEYS[at]], 'PXAT', last)
  else
    redis.call('UNLINK', KEYS[2 * count + at])
  end
end

-- The sidecar's own open misses: the record that holds them, how many it holds, and how many no
-- record does. `last` is given if Redis may have gone back in time since. A change may have been
-- lost along with them, so any that are missing count as stale.
local function add_lost_misses(record, id, last, recorded, unrecorded)
  local is_intact = record.id == id and (last == '0' or record.last == last)
  local lost = unrecorded + (is_intact and 0 or recorded)
  if lost > 0 then
    open_misses(record, 'stale_misses', lost, build_timeout)
    record.voted = nil
  end
  record.last = stamp
end

-- Whether a TTL of `left` ms is the one that the cap gave. The clock moves while a script runs.
local function has_cap(record, left)
  return left >= 0 and math.abs(now + left - record.cap_until) < 50
end

