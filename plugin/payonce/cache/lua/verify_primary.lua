-- Drops every entry after a failover or a restart, since the server may have lost a purge.
-- Returns the primary's id and the number of dropped entries.
local index, deadlines, discarded, orphans, id_key = unpack(KEYS)
-- The id at the caller's last purge, or empty. An old primary still accepts purges after other
-- workers have moved to the new one.
local purge_id = ARGV[1]
local call, id, dropped_count = redis.call, get_primary_id(), 0

local function has_changed_since(old_id)
  return old_id:sub(1, #id) ~= id
end

if has_changed_since(call('GET', id_key) or '') or (purge_id ~= '' and has_changed_since(purge_id))
then
  -- index.lua then resets the other keys.
  call('UNLINK', index)
  call('SET', id_key, id)
  dropped_count = call('ZCARD', deadlines)
  if dropped_count > 0 and call('RENAMENX', deadlines, orphans) == 0 then
    -- An earlier drop is still being freed, so these entries are only the few written since.
    for _, key in ipairs(call('ZRANGE', deadlines, 0, -1)) do
      call('ZADD', orphans, 0, key)
    end
  end
end

-- One batch for each call, so that no script blocks the server. maintenance.lua frees the values.
local batch = call('ZRANGE', orphans, 0, 1999)
if #batch > 0 then
  call('ZREM', orphans, unpack(batch))
  call('SADD', discarded, unpack(batch))
end
return { id, dropped_count }
