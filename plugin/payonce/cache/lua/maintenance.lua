-- Renew the caller's single-flight locks, update the capacity, and evict entries.
local lock_ttl = ARGV[FIRST_ARG]
for i = FIRST_KEY, #KEYS do
  if call('GET', KEYS[i]) == ARGV[FIRST_ARG + 1 + i - FIRST_KEY] then
    call('PEXPIRE', KEYS[i], lock_ttl)
  end
end

-- The cache grows only while the server uses less than this fraction of `maxmemory`.
local MAX_MEMORY_RATIO = 0.7
-- The cache's minimum fraction on a server with an eviction policy, which may always be full.
local MIN_MEMORY_RATIO = 0.05

local function measure_capacity()
  local memory = redis.pcall('INFO', 'memory')
  if type(memory) ~= 'string' then
    -- The ACL denies INFO, so only shrink.lua limits the capacity.
    local capacity, capacity_expiry = unpack(call('HMGET', index, 'room', 'room until'))
    if now() < tonumber(capacity_expiry) then
      return tonumber(capacity)
    end
    return UNLIMITED
  end
  local limit = tonumber(memory:match('\nmaxmemory:(%d+)')) or 0
  if limit == 0 then
    return UNLIMITED
  end
  local capacity = estimate_cache_memory() + limit * MAX_MEMORY_RATIO
    - memory:match('\nused_memory:(%d+)')
  if memory:find('maxmemory_policy:noeviction', 1, true) then
    return math.max(math.floor(capacity), 0)
  end
  return math.floor(math.max(capacity, limit * MIN_MEMORY_RATIO))
end

local capacity = measure_capacity()
if capacity ~= tonumber(call('HGET', index, 'room')) then
  set_field('room', capacity)
end
for _, key in ipairs(list_expired(500)) do
  drop_entry(key)
end
evict_entries(nil, 0)
-- `discarded` includes the keys of workers that exited before running free_values.lua.
return { call('SRANDMEMBER', discarded, 2500), capacity }
