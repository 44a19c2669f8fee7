-- Carries out clients' writes, and limits how long each value stays. For each key, packed in one:
-- what the sidecar knows of it; a cap in ms; 1 if the application writes keys that it has not
-- missed; 1 if the writer's connection had the miss; four for `add_lost_misses`; the number of writes; and each write's effect and number of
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
  if fill.has_unasked_writes or not fill.is_asked then record.is_rewritten = true end
  if decision == STORE then
    record.expires, record.cap_until = nil, math.min(record.cap_until, now)
    return STORED
  end
  local limit = decision == CAP and now + fill.cap or record.cap_until
  if decision == CAP_AGAIN then limit = now + math.ceil(build_timeout / 5) end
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

-- Notes how things stand before a value is written. `is_made` if that is too late.
local function begin_fill(key, record, fill, effect, is_made)
  fill.fresh, fill.stale = total(record.fresh_misses), total(record.stale_misses) + total_in_format_1(record)
  fill.is_asked = fill.fresh + fill.stale > 0
  fill.is_changed = fill.known ~= 'unchanged' or record.changed_until > now or fill.stale > 0
  fill.is_judged, fill.before, fill.had_value = is_watched(record, fill), nil, nil
  if is_made then return end
  if fill.is_judged then
    local value, held = read_value(key)
    fill.before, fill.had_value = held == 'string' and value, value
  elseif is_strict and not fill.is_asked then
    fill.had_value = redis.call('EXISTS', key) == 1
  end
  if not fill.had_value then record.value = nil end
  -- What is there is what this write was meant to replace, or has taken its place.
  local is_displaced = fill.is_judged and not is_strict and not fill.is_asked and is_old(record, record.value)
  if effect == 'add' and (record.is_refreshing or is_displaced) then redis.call('UNLINK', key) end
end

-- Gives the verdict, any habit that the write shows, and whether it ends a build.
local function end_fill(key, record, fill, effect)
  local digest, held
  if fill.is_judged then digest, held = digest_of(key) end
  fill.digest, fill.is_part = digest, held == 'hash'
  -- A script may only have read the value.
  if effect == 'other' and digest and digest == record.value then
    if record.cap_until > now then cap(key, record, record.cap_until) end
    return NO_VERDICT, nil, true
  end
  if effect ~= 'set' and effect ~= 'add' and redis.call('EXISTS', key) == 0 then
    return NO_VERDICT, nil, effect == 'other'
  end
  local verdict, habit = STORED, not fill.is_asked and (fill.had_value or fill.is_changed) and 'unasked_writes'
  if digest then
    local decision = fill.known == 'unfollowable' and CUT or judge(record, fill)
    verdict = carry_out(key, record, fill, decision, fill.before)
    if decision == DROP and record.drops >= MANY_DROPS then
      habit = fill.is_asked and 'unfilled_misses' or 'dropped_writes'
    end
  end
  close_miss(record)
  record.is_refreshing = nil
  return verdict, habit, fill.is_asked or verdict ~= SUSPECT
end

-- A condition such as GT must meet the TTL that the client set.
local function lift_cap(key, record)
  if not record.expires or not has_cap(record, redis.call('PTTL', key)) then return end
  if record.expires < 0 then redis.call('PERSIST', key) else redis.call('PEXPIREAT', key, record.expires) end
end

local function write_all(at, packed)
  local known, life, has_unasked_writes, is_from_reader, id, last, recorded, unrecorded, writes, from =
    struct.unpack('<sdddssddd', packed)
  if skip_forbidden(packed, from, writes) then return 0 end
  local fill = {known = known, cap = life, has_unasked_writes = has_unasked_writes == 1,
    is_from_reader = is_from_reader == 1}
  local key, record, is_lease_spent = KEYS[at], read_record(at), false
  add_lost_misses(record, id, last, recorded, unrecorded)
  local answer, open_effect, open_at = {record.id, stamp, ''}
  local function end_open_fill()
    if open_at then
      local verdict, habit, ends_build = end_fill(key, record, fill, open_effect)
      answer[3], answer[open_at], is_lease_spent = habit or answer[3], verdict, is_lease_spent or ends_build
    end
    open_effect, open_at = nil, nil
  end
  for number = 1, writes do
    local effect, words, rest = struct.unpack('<sd', packed, from)
    local reply, is_whole = 1, effect == 'set' or effect == 'add'
    -- Writes to parts of a value, and the EXPIREs among them, are one fill.
    if is_whole then end_open_fill() end
    if effect ~= 'expire' and not open_at then begin_fill(key, record, fill, effect, words == 0) end
    if words > 0 then
      if effect == 'expire' then lift_cap(key, record) end
      reply = redis.pcall(unpack(ARGV, cursor, cursor + words - 1))
    end
    answer[2 * number + 2], answer[2 * number + 3] = type(reply) == 'table' and reply.ok or reply, NO_VERDICT
    if effect == 'expire' then
      if record.cap_until > now then cap(key, record, record.cap_until) end
    elseif type(reply) ~= 'table' or not reply.err then
      open_effect, open_at = effect, 2 * number + 3
    end
    if is_whole then end_open_fill() end
    cursor, from = cursor + words, rest
  end
  end_open_fill()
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
