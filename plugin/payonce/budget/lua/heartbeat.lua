-- `heartbeats` scores each 'WORKER HOSTNAME' by the server time at which its heartbeat expires.
-- An empty `member` only reads.
local heartbeats, member, timeout = KEYS[1], ARGV[1], tonumber(ARGV[2])
local RETENTION = 3600e3
local time = now()
if member ~= '' then
  -- First, because a server at `maxmemory` rejects ZADD as a script's first write.
  call('ZREMRANGEBYSCORE', heartbeats, '-inf', time - RETENTION)
  call('ZADD', heartbeats, time + timeout, member)
end
return { time, call('ZRANGE', heartbeats, 0, -1, 'WITHSCORES') }
