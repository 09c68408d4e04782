local names, by_age, max_count = KEYS[1], KEYS[2], tonumber(ARGV[1])
local time = now()
for i = 2, #ARGV, 2 do
  call('HSET', names, ARGV[i], ARGV[i + 1])
  call('ZADD', by_age, time, ARGV[i])
end
for _, digest in ipairs(call('ZRANGE', by_age, 0, -max_count - 1)) do
  call('HDEL', names, digest)
  call('ZREM', by_age, digest)
end
