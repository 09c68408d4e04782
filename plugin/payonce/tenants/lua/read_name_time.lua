-- Returns the time at which the digest ARGV[1] was last stored, or 0. KEYS: each level's sorted set.
for _, by_age in ipairs(KEYS) do
  local time = redis.call('ZSCORE', by_age, ARGV[1])
  if time then
    return time
  end
end
return 0
