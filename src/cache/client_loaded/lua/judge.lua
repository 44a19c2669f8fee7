-- Decides what becomes of a value that a client has just written. docs/consistency.md states the
-- rules. It changes only the record, where it keeps, until the next change:
--   voted, doubts   strict: the last fill's digest, and how many more like it must come
--   has_doubted     eventual: the one early rebuild that a change may cost has been spent
--   drops           how many writes have been dropped
--   is_rewritten    the application writes keys that it has not missed
local STORE, CAP, CUT, DROP, KEEP_CAP, UNDO = 1, 2, 3, 4, 5, 6
-- For this long after a cap, new bytes may be a hit on the capped value, written back with a new date.
local DISTRUST = 3000

local function is_old(record, digest)
  for _, old in ipairs(record.old or {}) do
    if old == digest then return true end
  end
  return false
end

-- With n stale misses open, one of n + 1 fills is fresh. If they are all alike, they all are.
local function judge_strictly(record, fill)
  if fill.fresh + fill.stale == 0 or fill.has_unasked_writes then return DROP end
  record.doubts = record.voted == fill.digest and record.doubts - 1 or fill.stale
  record.voted = fill.digest
  return (fill.stale == 0 or record.doubts <= 0) and CAP or DROP
end

local function judge_eventually(record, fill)
  local is_asked, follows_old = fill.fresh + fill.stale > 0, is_old(record, record.value)
  if not is_asked and not record.value then
    local has_had_its_time = record.cap_until > 0 and record.cap_until <= now
    return (has_had_its_time or is_old(record, fill.digest)) and DROP or CUT
  end
  if fill.fresh == 0 and record.value and is_old(record, fill.digest) then return UNDO end
  if not fill.is_changed then
    if is_asked or follows_old and record.cap_until <= now then return STORE end
    if record.cap_until > now then return KEEP_CAP end
    return now < record.cap_until + DISTRUST and DROP or STORE
  end
  if fill.fresh == 0 and is_asked then return CUT end
  local is_doubtful = fill.stale > 0
    or not is_asked and not follows_old
    or fill.has_unasked_writes and is_old(record, fill.digest)
  if is_doubtful and not record.has_doubted then
    record.has_doubted = true
    return CUT
  end
  return (is_asked or follows_old) and CAP or KEEP_CAP
end

-- Whether there is anything to judge by. If not, the value stays as it was sent.
local function is_watched(record, fill)
  return fill.is_changed or record.cap_until + (record.is_rewritten and AFTER_CAP or 0) > now
end

local function judge(record, fill)
  if fill.digest == record.value and (fill.fresh == 0 or fill.has_unasked_writes) then
    return record.cap_until > now and KEEP_CAP or STORE
  end
  if is_strict then return fill.is_changed and judge_strictly(record, fill) or STORE end
  return judge_eventually(record, fill)
end

