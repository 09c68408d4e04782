-- The prefix of the scripts that write to a bounded hash whose items expire.
-- `metadata` maps names to values, and `deadlines` sorts the names by expiry.
local index, metadata, deadlines = unpack(KEYS)
local name, ttl, max_items = ARGV[1], tonumber(ARGV[3]), tonumber(ARGV[4])

local function set_item(value)
  call('HSET', metadata, name, value)
  call('ZADD', deadlines, now() + ttl, name)
  if call('HLEN', metadata) ~= call('ZCARD', deadlines) then
    -- The server has evicted one of the two keys.
    call('UNLINK', metadata, deadlines)
    call('HSET', metadata, name, value)
    call('ZADD', deadlines, now() + ttl, name)
  end

  -- Keep at most one item for each 1000 bytes of the cache's capacity, but at least 100.
  local capacity = tonumber(call('HGET', index, 'room')) or math.huge
  max_items = math.min(max_items, math.max(capacity / 1000, 100))
  for _ = 1, 10 do
    local first, deadline = unpack(call('ZRANGE', deadlines, 0, 0, 'WITHSCORES'))
    if not first or (tonumber(deadline) > now() and call('HLEN', metadata) <= max_items) then
      break
    end
    call('HDEL', metadata, first)
    call('ZREM', deadlines, first)
  end
  if call('PTTL', metadata) < ttl then
    call('PEXPIRE', metadata, ttl)
    call('PEXPIRE', deadlines, ttl)
  end
end
