local deadline = tonumber(call('ZSCORE', KEYS[3], ARGV[1])) or 0
return deadline > now() and call('HGET', KEYS[2], ARGV[1])
