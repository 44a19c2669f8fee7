-- Carries out clients' writes, and limits how long each value stays. For each key, packed in one:
-- what the sidecar knows of it; a cap in ms; 1 if the application writes keys that it has not
-- missed; four for `add_lost_misses`; the number of writes; and each write's effect and number of
-- words. The words follow. A write with none has been carried out already.
-- Gives for each key its record's `id` and `last`, a habit that it shows, and each write's reply
-- and verdict. Gives 0 instead, having made none of them, if snowshed's user may not make them all.
local STORED, CAPPED, SUSPECT, NO_VERDICT = 0, 1, 2, 3
local SUSPECT_LIFE, MANY_DROPS, MOST_OLD = 1000, 8, 4
local answers, spent_leases, cursor = {}, {}, FIRST_ENTRY

-- There is no telling which miss a fill answers, so the stale ones stay open longest. The newest
-- goes first, so that one which no fill will answer does expire.
local function close_miss(record)
  local misses, newest = next(record.fresh_misses) and record.fresh_misses or record.stale_misses
  for deadline in pairs(misses) do
    if not newest or deadline > newest then newest = deadline end
  end
  if newest then misses[newest] = misses[newest] > 1 and misses[newest] - 1 or nil end
end

local function cap(key, record, cap_until)
  local left = redis.call('PTTL', key)
  if left == -2 then return end
  if not (record.expires and has_cap(record, left)) then record.expires = left < 0 and -1 or now + left end
  record.cap_until = cap_until
  if left == -1 or record.expires < 0 or record.expires > cap_until then
    redis.call('PEXPIREAT', key, cap_until)
  end
end

-- Does what `judge` has decided, and gives the verdict. `before` is the string that was there.
local function carry_out(key, record, fill, decision, before)
  if decision == UNDO and before then
    redis.call('SET', key, before, 'KEEPTTL')
    if record.cap_until > now then cap(key, record, record.cap_until) end
    return SUSPECT
  end
  if record.value and record.value ~= fill.digest then
    record.old = {record.value, unpack(record.old or {}, 1, math.min(#(record.old or {}), MOST_OLD - 1))}
  end
  if decision == DROP or decision == UNDO or decision == CUT and is_strict then
    redis.call('UNLINK', key)
    record.value, record.expires, record.drops = nil, nil, record.drops + 1
    return SUSPECT
  end
  record.value = fill.digest
  if fill.has_unasked_writes or fill.fresh + fill.stale == 0 then record.is_rewritten = true end
  if decision == STORE then
    record.expires, record.cap_until = nil, math.min(record.cap_until, now)
    return STORED
  end
  local limit = decision == CAP and now + fill.cap or record.cap_until
  if decision == CUT then limit = limit > now and math.min(limit, now + SUSPECT_LIFE) or now + SUSPECT_LIFE end
  cap(key, record, limit > now and limit or now + fill.cap)
  return decision == CUT and SUSPECT or CAPPED
end

-- Moves the cursor past a key's writes if any is forbidden.
local function skip_forbidden(packed, from, writes)
  local after, is_allowed = cursor, true
  for _ = 1, writes do
    local _, words, rest = struct.unpack('<sd', packed, from)
    is_allowed = is_allowed and (words == 0 or redis.acl_check_cmd(unpack(ARGV, after, after + words - 1)))
    after, from = after + words, rest
  end
  if not is_allowed then cursor = after end
  return not is_allowed
end

-- Gives the reply, the verdict, any habit that the write shows, and whether it ends a build.
local function write(key, record, fill, effect, words)
  fill.fresh, fill.stale = total(record.fresh_misses), total(record.stale_misses)
  fill.is_changed = fill.known ~= 'unchanged' or record.changed_until > now or fill.stale > 0
  local is_asked, is_judged = fill.fresh + fill.stale > 0, is_watched(record, fill)
  local reply, had_value, before, held = 1
  if words > 0 and effect ~= 'expire' then
    if is_judged then before, held = read_value(key) end
    had_value = before or is_strict and not is_asked and redis.call('EXISTS', key) == 1
    if not had_value then record.value = nil end
    -- What is there is what this write was meant to replace, or has taken its place.
    local is_displaced = is_judged and not is_strict and not is_asked and is_old(record, record.value)
    if effect == 'add' and (record.is_refreshing or is_displaced) then redis.call('UNLINK', key) end
  end
  if words > 0 then
    reply, cursor = redis.pcall(unpack(ARGV, cursor, cursor + words - 1)), cursor + words
  end
  if type(reply) == 'table' and reply.err then return reply, NO_VERDICT end
  fill.digest = is_judged and effect ~= 'expire' and digest_of(key)
  -- A script may only have read the value.
  if effect == 'expire' or effect == 'other' and fill.digest and fill.digest == record.value then
    if record.cap_until > now then cap(key, record, record.cap_until) end
    return reply, NO_VERDICT, nil, effect == 'other'
  end
  if effect ~= 'set' and effect ~= 'add' and redis.call('EXISTS', key) == 0 then
    return reply, NO_VERDICT, nil, effect == 'other'
  end
  local verdict, habit = STORED, not is_asked and (had_value or fill.is_changed) and 'unasked_writes'
  if fill.digest then
    local decision = fill.known == 'unfollowable' and CUT or judge(record, fill)
    verdict = carry_out(key, record, fill, decision, held == 'string' and before)
    if decision == DROP and record.drops >= MANY_DROPS then
      habit = is_asked and 'unfilled_misses' or 'dropped_writes'
    end
  end
  close_miss(record)
  record.is_refreshing = nil
  return reply, verdict, habit, is_asked or verdict ~= SUSPECT
end

local function write_all(at, packed)
  local known, life, has_unasked_writes, id, last, recorded, unrecorded, writes, from =
    struct.unpack('<sddssddd', packed)
  if skip_forbidden(packed, from, writes) then return 0 end
  local fill = {known = known, cap = life, has_unasked_writes = has_unasked_writes == 1}
  local record, is_lease_spent = read_record(at), false
  add_lost_misses(record, id, last, recorded, unrecorded)
  local answer = {record.id, stamp, ''}
  for number = 1, writes do
    local effect, words, rest = struct.unpack('<sd', packed, from)
    local reply, verdict, habit, ends_build = write(KEYS[at], record, fill, effect, words)
    answer[3], from, is_lease_spent = habit or answer[3], rest, is_lease_spent or ends_build
    answer[2 * number + 2] = type(reply) == 'table' and reply.ok or reply
    answer[2 * number + 3] = verdict
  end
  if is_lease_spent then spent_leases[#spent_leases + 1] = KEYS[count + at] end
  write_record(at, record)
  return answer
end

for at = 1, count do
  cursor = cursor + 1
  answers[at] = write_all(at, ARGV[cursor - 1])
end
if #spent_leases > 0 then redis.call('DEL', unpack(spent_leases)) end
return answers
