-- An entry that is missing from the index cannot be purged, so it is never served.
return redis.call('HEXISTS', KEYS[1], ARGV[1]) == 1 and redis.call('GET', KEYS[2])
