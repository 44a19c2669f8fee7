-- Decides what becomes of a value that a client has just written. docs/client-loaded.md has the
-- rules. It changes only the record, where it keeps, until the next change:
--   voted, doubts   strict: the last fill's digest, and how many more like it must come
--   has_doubted     eventual: the one early rebuild that a change may cost has been spent
--   deleted         the digest of the value that the change deleted
--   is_written_back a write with no miss has repeated a value
--   extra_caps      how often `deleted` has come back after a cap
--   drops            how many writes have been dropped
--   is_rewritten    the application writes keys that it has not missed
local STORE, CAP, CUT, DROP, KEEP_CAP, UNDO, CAP_AGAIN = 1, 2, 3, 4, 5, 6, 7
local MOST_EXTRA_CAPS = 5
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
  if not fill.is_asked or fill.has_unasked_writes then return DROP end
  record.doubts = record.voted == fill.digest and record.doubts - 1 or fill.stale
  record.voted = fill.digest
  return (fill.stale == 0 or record.doubts <= 0) and CAP or DROP
end

-- The cap has ended, or soon will. Whatever is stored now stays.
local function judge_after_cap(record, fill, follows_old)
  if fill.is_asked then
    -- The value has yet to show the change. This may be a hit's write-back, and the build have failed.
    local may_be_hit = fill.digest == record.deleted and record.is_written_back and not fill.is_from_reader
    if not may_be_hit or record.extra_caps == MOST_EXTRA_CAPS then return STORE end
    record.extra_caps = record.extra_caps + 1
    return CAP_AGAIN
  end
  if record.cap_until > now then return KEEP_CAP end
  return (follows_old or fill.is_part or now >= record.cap_until + DISTRUST) and STORE or DROP
end

-- A write to a hash `is_part`: it may be one of several, of which only the first answers the miss.
local function judge_eventually(record, fill)
  local follows_old, repeats_old = is_old(record, record.value), is_old(record, fill.digest)
  if not fill.is_asked and not record.value then
    local has_had_its_time = record.cap_until > 0 and record.cap_until <= now
    return (has_had_its_time or repeats_old or fill.is_part) and DROP or CUT
  end
  if fill.fresh == 0 and record.value and repeats_old and not fill.is_part then return UNDO end
  if not fill.is_changed then return judge_after_cap(record, fill, follows_old) end
  if fill.fresh == 0 and fill.is_asked then return CUT end
  local is_doubtful = fill.stale > 0
    or not fill.is_asked and not follows_old
    or fill.has_unasked_writes and repeats_old
  if is_doubtful and not record.has_doubted then
    record.has_doubted = true
    return CUT
  end
  return (fill.is_asked or follows_old) and CAP or KEEP_CAP
end

-- Whether there is anything to judge by. If not, the value stays as it was sent.
local function is_watched(record, fill)
  return fill.is_changed or record.cap_until + (record.is_rewritten and AFTER_CAP or 0) > now
end

local function judge(record, fill)
  if not fill.is_asked and (fill.digest == record.value or is_old(record, fill.digest)) then
    record.is_written_back, record.is_rewritten = true, true
  end
  if fill.digest == record.value and (fill.fresh == 0 or fill.has_unasked_writes) then
    return record.cap_until > now and KEEP_CAP or STORE
  end
  if is_strict then return fill.is_changed and judge_strictly(record, fill) or STORE end
  return judge_eventually(record, fill)
end

