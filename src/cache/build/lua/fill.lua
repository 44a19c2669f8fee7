-- Carries out clients' writes, and limits how long each value stays. ARGV[4]: how long a suspect
-- one does, in ms. Then for each key: what the sidecar knows of it; a cap in ms; three for
-- `add_lost_misses`; 1 if the fill may answer a miss that was not counted; and the number of writes.
-- Each write is its effect, its number of words, and the words. One with no words has been carried
-- out already.
-- Gives for each key its record's id, 1 if a fill answered no miss, and each write's reply and
-- verdict. Gives 0 instead, having made none of them, if snowshed's user may not make them all.
local STORED, CAPPED, SUSPECT, NO_VERDICT = 0, 1, 2, 3
local answers, suspect_life, cursor = {}, tonumber(ARGV[4]), 5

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
local function skip_forbidden(writes)
  local after, is_allowed = cursor, true
  for _ = 1, writes do
    local last = after + 1 + ARGV[after + 1]
    is_allowed = is_allowed and (last == after + 1 or redis.acl_check_cmd(unpack(ARGV, after + 2, last)))
    after = last + 1
  end
  if not is_allowed then cursor = after end
  return not is_allowed
end

local function write(at, opening, writes)
  local key, known, cap = KEYS[at], ARGV[opening], ARGV[opening + 1]
  local record, has_written = read_record(at), false
  add_lost_misses(record, unpack(ARGV, opening + 2, opening + 4))
  local answer = {record.id, 0}
  for _ = 1, writes do
    local effect, words, reply, verdict = ARGV[cursor], tonumber(ARGV[cursor + 1]), 1, NO_VERDICT
    if words > 0 then
      if effect == 'add' and record.replace_until > 0 then redis.call('UNLINK', key) end
      reply = redis.pcall(unpack(ARGV, cursor + 2, cursor + 1 + words))
    end
    cursor = cursor + 2 + words
    if type(reply) ~= 'table' or not reply.err then
      has_written = true
      if effect == 'expire' then
        if record.cap_until > now then redis.call('PEXPIRE', key, record.cap_until - now, 'LT') end
      else
        verdict = judge(record, known)
        if effect ~= 'other' then
          if record.fresh + record.stale + record.uncounted_until == 0 then answer[2] = 1 end
          close_miss(record, ARGV[opening + 5] == '1' and record.uncounted_until > 0)
        end
        record.replace_until = nil
        if verdict ~= STORED then
          limit(key, record, verdict == CAPPED and tonumber(cap) or suspect_life)
        elseif effect == 'set' then
          record.cap_until = nil
        end
        local is_dropped = verdict == SUSPECT and suspect_life == 0
        if not is_dropped or record.stale == 0 then redis.call('DEL', KEYS[count + at]) end
      end
    end
    answer[#answer + 1] = reply
    answer[#answer + 1] = verdict
  end
  if has_written then write_record(at, record) else answer[1] = false end
  return answer
end

for at = 1, count do
  local opening, writes = cursor, tonumber(ARGV[cursor + 6])
  cursor = cursor + 7
  answers[at] = skip_forbidden(writes) and 0 or write(at, opening, writes)
end
return answers
