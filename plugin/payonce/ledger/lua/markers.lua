-- `markers` scores each marker by the server time at which it expires. ARGV[2] replaces ARGV[1].
-- With no arguments it returns the markers that have not expired.
local markers, TTL = KEYS[1], 60e3
if #ARGV == 0 then
  return call('ZRANGEBYSCORE', markers, now(), '+inf')
end
call('ZREMRANGEBYSCORE', markers, '-inf', now())
call('ZREM', markers, ARGV[1])
call('ZADD', markers, now() + TTL, ARGV[2])
return {}
