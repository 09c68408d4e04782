-- The prefix of every script that changes or counts entries.
--
-- `index` maps each key to "bytes response_id models tenant", and has HEADER_FIELD_COUNT other
-- fields. Its field `room` is the cache's capacity in bytes of server memory.
-- `response_order` and `vector_order` sort keys by serial number, and `deadlines` by expiry time.
-- `response_ids` has "response_id key" members, `invalidated_ids` the ids that must not be stored,
-- and `evicted` the suffixes of recently evicted keys.
--
-- A script may access only declared keys. So it removes an entry from `index`, which stops it from
-- being served, and adds it to `discarded`. The caller then deletes the value with free_values.lua.
local index, response_order, vector_order, deadlines, response_ids, invalidated_ids, evicted,
  discarded = unpack(KEYS)
local FIRST_KEY, FIRST_ARG, HEADER_FIELD_COUNT = 9, 4, 5
local new_generation, max_size, max_bytes = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local UNLIMITED = 2 ^ 50

local function count_entries()
  return call('ZCARD', response_order) + call('ZCARD', vector_order)
end

local entry_count = count_entries()
if call('HLEN', index) ~= entry_count + HEADER_FIELD_COUNT
  or call('ZCARD', deadlines) ~= entry_count
then
  -- The index is new, or the server evicted part of it. Resetting it purges every entry.
  call('UNLINK', index, response_order, vector_order, deadlines, response_ids, invalidated_ids,
    evicted)
  call('HSET', index, 'generation', new_generation, 'bytes', 0, 'serial', 0,
    'room', UNLIMITED, 'room until', 0)
end
local generation = call('HGET', index, 'generation')

-- Starts with a deletion, because a server at `maxmemory` rejects only a script's first write.
local function set_field(name, value)
  call('HDEL', index, name)
  call('HSET', index, name, value)
end

local function remove_from_index(key)
  local index_record = call('HGET', index, key)
  if not index_record then
    return false
  end
  local bytes, response = index_record:match('^(%d+) (%S*)')
  call('HDEL', index, key)
  call('ZREM', response_order, key)
  call('ZREM', vector_order, key)
  call('ZREM', deadlines, key)
  call('ZREM', response_ids, response .. ' ' .. key)
  call('HINCRBY', index, 'bytes', 0 - bytes)
  return true
end

local dropped = {}

local function drop_entry(key)
  if remove_from_index(key) then
    call('SADD', discarded, key)
    dropped[#dropped + 1] = key
  end
end

local function list_expired(limit)
  return call('ZRANGEBYSCORE', deadlines, '-inf', now(), 'LIMIT', 0, limit)
end

-- An upper bound, which includes allocator rounding and index overhead.
local function estimate_memory(bytes, entries)
  return math.floor(bytes * 1.25) + entries * 900
end

local function estimate_cache_memory()
  return estimate_memory(call('HGET', index, 'bytes'), count_entries())
end

local function get_oldest_serial(order)
  local oldest = call('ZRANGE', order, 0, 0, 'WITHSCORES')
  return tonumber(oldest[2]) or math.huge
end

-- Return the sorted set from which an entry must be evicted, or nil.
local function find_set_over_limit()
  if call('ZCARD', response_order) > max_size then
    return response_order
  end
  local bytes, capacity = unpack(call('HMGET', index, 'bytes', 'room'))
  if tonumber(bytes) <= max_bytes
    and estimate_memory(bytes, count_entries()) <= tonumber(capacity)
  then
    return nil
  end
  if get_oldest_serial(vector_order) < get_oldest_serial(response_order) then
    return vector_order
  end
  return response_order
end

-- Evict expired entries first, then the oldest. `cyclic_order` is set if one of its newest
-- `written_count` entries was recently evicted: then a random older entry of that set is evicted.
-- After 2000 iterations, the rest is left to maintenance.lua.
local function evict_entries(cyclic_order, written_count)
  local serial = call('HGET', index, 'serial')
  for iteration = 1, 2000 do
    local order = find_set_over_limit()
    if not order then
      break
    end
    local victim = list_expired(1)[1]
    if not victim then
      local rank = 0
      local other_count = call('ZCARD', order) - written_count
      if order == cyclic_order and other_count > 0 then
        rank = tonumber(redis.sha1hex(serial .. ' ' .. iteration):sub(1, 8), 16) % other_count
      end
      victim = call('ZRANGE', order, rank, rank)[1]
    end
    drop_entry(victim)
    call('ZADD', evicted, serial, victim:sub(-12))
  end
  if #dropped > 0 then
    call('ZREMRANGEBYRANK', evicted, 0, -2 - math.floor(count_entries() / 2))
  end
end
