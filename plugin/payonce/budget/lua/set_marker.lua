local value, ttl, replace = ARGV[1], ARGV[2], ARGV[3] == '1'
local previous = redis.call('GET', KEYS[1])
if replace or not previous or tonumber(value) >= tonumber(previous) then
  redis.call('SET', KEYS[1], value, 'EX', ttl)
end
return previous
