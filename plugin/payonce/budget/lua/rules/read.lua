-- Returns the revision, and the rules only if they are newer than the caller's.
local revision = tonumber(redis.call('HGET', KEYS[1], 'revision')) or 0
if revision > tonumber(ARGV[1]) then
  return { revision, redis.call('HGETALL', KEYS[1]) }
end
return { revision, {} }
