-- Adds ledger lines to the set `outbox` and returns how many did not fit. `size` is its bytes.
local outbox, size, max_bytes = KEYS[1], KEYS[2], tonumber(ARGV[1])
-- At most a tenth of `maxmemory`, so that budget writes still fit. An ACL may forbid INFO.
local memory = redis.pcall('INFO', 'memory')
local maxmemory = type(memory) == 'string' and tonumber(memory:match('\nmaxmemory:(%d+)')) or 0
if maxmemory > 0 then
  max_bytes = math.min(max_bytes, maxmemory / 10)
end
local used_bytes = redis.call('EXISTS', outbox) == 1 and tonumber(redis.call('GET', size)) or 0
local rejected_count = 0
for index = 2, #ARGV do
  local line = ARGV[index]
  if used_bytes + #line <= max_bytes then
    used_bytes = used_bytes + #line * redis.call('SADD', outbox, line)
  else
    rejected_count = rejected_count + 1 - redis.call('SISMEMBER', outbox, line)
  end
end
redis.call('SET', size, used_bytes)
return rejected_count
