-- `clock` advances by at most 5 s in each call, so a jump of the server's clock expires nothing.
local time = now()
local elapsed = time - (call('HGET', state_key, 'tended') or 0)
if math.abs(elapsed) >= 1000 then
  clock = clock + math.max(0, math.min(elapsed, 5000))
  call('HSET', state_key, 'tended', time, 'clock', clock)
end

local names = call('ZRANGEBYSCORE', expiry_key, '-inf', clock, 'LIMIT', 0, 1000)
for _, name in ipairs(names) do
  if get_totals(name)[2] == '0' then
    delete_entry(name)
  else
    call('ZADD', expiry_key, clock + RETENTION.account, name)
  end
end
if #names > 0 then
  save_metadata()
end

-- `writer` is empty unless it has just reconnected. It has replayed its writes, but other workers
-- may expect a higher checkpoint: they can have seen a write whose reply never reached it.
local writer, min_sequence, max_count = ARGV[3], ARGV[4], ARGV[5]
if writer ~= '' then
  trim_checkpoints()
  call('ZADD', checkpoints_key, changes, writer)
end
return build_reply(
  call('ZREVRANGEBYSCORE', checkpoints_key, '+inf', min_sequence, 'WITHSCORES', 'LIMIT',
    0, max_count)
)
