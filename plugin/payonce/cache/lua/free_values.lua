-- Delete the values of entries that were removed from the index and not stored again since.
local index, discarded = KEYS[1], KEYS[2]
for i, key in ipairs(ARGV) do
  redis.call('SREM', discarded, key)
  if redis.call('HEXISTS', index, key) == 0 then
    redis.call('DEL', KEYS[i + 2])
  end
end
