-- `workers` is a sorted set of worker ids, scored by lease expiry time.
local state, workers = KEYS[1], KEYS[2]
local worker, supervisor = ARGV[1], ARGV[2]
local LEASE_MS, DAY_MS = 5000, 86400e3

local function remove_expired_workers()
  call('ZREMRANGEBYSCORE', workers, '-inf', now())
end

local function has_no_workers()
  remove_expired_workers()
  return call('ZCARD', workers) == 0
end

-- The next worker to join resets `state`. Its TTL is long, so that it survives an outage.
local function renew_lease()
  remove_expired_workers()
  call('ZADD', workers, now() + LEASE_MS, worker)
  call('HSET', state, 'supervisor', supervisor)
  call('PEXPIRE', workers, DAY_MS)
  call('PEXPIRE', state, DAY_MS)
end
