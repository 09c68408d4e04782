-- Runs after an out-of-memory error. Lowers the capacity to 2/3 of the cache's usage for an hour,
-- unless the usage is at most MIN_SHRINK_BYTES or the last shrink was under a second ago.
local HOUR, MIN_SHRINK_BYTES = 3600e3, 50e3
local used = estimate_cache_memory()
local last_shrink_time = call('HGET', index, 'room until') - HOUR
if used > MIN_SHRINK_BYTES and now() > last_shrink_time + 1000 then
  set_field('room', math.floor(used * 2 / 3))
  set_field('room until', now() + HOUR)
  evict_entries(nil, 0)
end
return { dropped }
