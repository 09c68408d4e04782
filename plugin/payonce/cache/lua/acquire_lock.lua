-- Without an index the generation is empty, and the caller must create one.
local index, lock_key = KEYS[1], KEYS[2]
local token, process_id, lock_ttl = unpack(ARGV)
local current_token = redis.call('GET', lock_key)
-- A lock with the caller's `process_id` is left over from a release that never reached Redis.
if not current_token or current_token:sub(1, #process_id) == process_id then
  redis.call('SET', lock_key, token, 'PX', lock_ttl)
  current_token = token
end
return { current_token, redis.call('HGET', index, 'generation') or '' }
