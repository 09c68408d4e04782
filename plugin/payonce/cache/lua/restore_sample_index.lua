-- Move the byte ARGV[2] to the front of the queue ARGV[1].
local queue = redis.call('HGET', KEYS[1], ARGV[1])
local position = queue and queue:find(ARGV[2], 1, true)
if position then
  local others = queue:sub(1, position - 1) .. queue:sub(position + 1)
  redis.call('HSET', KEYS[1], ARGV[1], ARGV[2] .. others)
end
