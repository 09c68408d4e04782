-- Store a value under each key from FIRST_KEY on. ARGV ends with (name, value) pairs.
local kind, labels, response, ttl, expected_generation = unpack(ARGV, FIRST_ARG)
local first_pair_index = FIRST_ARG + 5
local written_count = #KEYS - FIRST_KEY + 1
local order = response_order
if kind == 'vector' then
  order = vector_order
end

local bytes = 0
for i = first_pair_index + 1, #ARGV, 2 do
  bytes = bytes + #ARGV[i]
end
if expected_generation ~= generation
  or call('SISMEMBER', invalidated_ids, response) == 1
  or estimate_memory(bytes, written_count) > tonumber(call('HGET', index, 'room'))
then
  return { dropped, 0 }
end

local deadline = now() + ttl
local cyclic_order
for i = 0, written_count - 1 do
  local key, value = unpack(ARGV, first_pair_index + 2 * i, first_pair_index + 2 * i + 1)
  -- SET is first, because a server at `maxmemory` rejects only a script's first write.
  call('SET', KEYS[FIRST_KEY + i], value, 'PX', ttl)
  remove_from_index(key)
  call('HSET', index, key, #value .. ' ' .. response .. ' ' .. labels)
  call('ZADD', order, call('HINCRBY', index, 'serial', 1), key)
  call('ZADD', deadlines, deadline, key)
  if response ~= '' then
    call('ZADD', response_ids, 0, response .. ' ' .. key)
  end
  if call('ZREM', evicted, key:sub(-12)) == 1 then
    cyclic_order = order
  end
end
call('HINCRBY', index, 'bytes', bytes)
evict_entries(cyclic_order, written_count)
return { dropped, 1 }
