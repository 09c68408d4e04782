-- KEYS: the hash of names, then the sorted set of each level. ARGV: the digests.
for _, digest in ipairs(ARGV) do
  if redis.call('HDEL', KEYS[1], digest) == 1 then
    for i = 2, #KEYS do
      redis.call('ZREM', KEYS[i], digest)
    end
  end
end
