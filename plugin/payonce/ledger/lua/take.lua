-- Removes the lines in ARGV[2..] from the set `outbox`, then returns up to ARGV[1] other lines.
local outbox, size = KEYS[1], KEYS[2]
for index = 2, #ARGV do
  if redis.call('SREM', outbox, ARGV[index]) == 1 then
    redis.call('DECRBY', size, #ARGV[index])
  end
end
return redis.call('SRANDMEMBER', outbox, ARGV[1])
