-- Carries out clients' writes, and limits how long each value stays. ARGV[4]: how long a suspect
-- one does, in ms. Then for each key, packed in one: the route's type; what the sidecar knows of it; a
-- cap in ms; three for `add_lost_misses`; 1 if the fill may answer a miss that was not counted; the
-- number of writes; and each write's effect and number of words. The words follow. A write with none
-- has been carried out already.
-- Gives for each key its record's id, 1 if a fill answered no miss, and each write's reply and
-- verdict. Gives 0 instead, having made none of them, if snowshed's user may not make them all.
local STORED, CAPPED, SUSPECT, NO_VERDICT = 0, 1, 2, 3
local answers, spent_leases, suspect_life, cursor = {}, {}, tonumber(ARGV[4]), 5

local function judge(record, known)
  if record.stale > 0 or record.suspect_until > 0 or known == 'unfollowable' then return SUSPECT end
  if known == 'unchanged' and record.changed_until == 0 then return STORED end
  return (record.fresh > 0 or record.uncounted_until > 0) and CAPPED or SUSPECT
end

-- There is no telling which miss a fill answers, so the stale ones stay open longest.
local function close_miss(record, may_be_uncounted)
  if record.fresh > 0 then
    record.fresh = record.fresh - 1
  elseif record.stale > 0 and not may_be_uncounted then
    record.stale = record.stale - 1
    if record.older > record.stale then record.older = record.stale end
  end
end

local function limit(key, record, life)
  record.cap_until = now + life
  if life > 0 then redis.call('PEXPIRE', key, life, 'LT') else redis.call('UNLINK', key) end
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

local function write(at, packed)
  local wanted, known, cap, id, recorded, unrecorded, has_reread, writes, from = struct.unpack('<ssdsdddd', packed)
  if skip_forbidden(packed, from, writes) then return 0 end
  local key, record, has_written, is_lease_spent = KEYS[at], read_record(at), false, false
  add_lost_misses(record, id, recorded, unrecorded)
  local answer = {record.id, 0, 1, NO_VERDICT}
  for number = 1, writes do
    local effect, words, rest = struct.unpack('<sd', packed, from)
    local reply, verdict = 1, NO_VERDICT
    if words > 0 then
      if effect == 'add' and record.replace_until > 0 then redis.call('UNLINK', key) end
      reply = redis.pcall(unpack(ARGV, cursor, cursor + words - 1))
    end
    cursor, from = cursor + words, rest
    if type(reply) ~= 'table' or not reply.err then
      has_written = true
      if effect == 'expire' then
        if record.cap_until > now then redis.call('PEXPIRE', key, record.cap_until - now, 'LT') end
      else
        verdict = judge(record, known)
        if verdict ~= STORED and not holds(key, wanted) then verdict = STORED end
        if effect ~= 'other' then
          if record.fresh + record.stale + record.uncounted_until == 0 then answer[2] = 1 end
          close_miss(record, has_reread == 1 and record.uncounted_until > 0)
        end
        if record.replace_until > 0 then record.replace_until = nil end
        if verdict ~= STORED then
          limit(key, record, verdict == CAPPED and cap or suspect_life)
        elseif effect == 'set' and record.cap_until > 0 then
          record.cap_until = nil
        end
        local is_dropped = verdict == SUSPECT and suspect_life == 0
        is_lease_spent = is_lease_spent or not is_dropped or record.stale == 0
      end
    end
    answer[2 * number + 1] = type(reply) == 'table' and reply.ok or reply
    answer[2 * number + 2] = verdict
  end
  if is_lease_spent then spent_leases[#spent_leases + 1] = KEYS[count + at] end
  if has_written then write_record(at, record) else answer[1] = false end
  return answer
end

for at = 1, count do
  cursor = cursor + 1
  answers[at] = write(at, ARGV[cursor - 1])
end
if #spent_leases > 0 then redis.call('DEL', unpack(spent_leases)) end
return answers
