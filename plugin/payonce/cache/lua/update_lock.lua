-- Run the command ARGV[2] on a single-flight lock, if its token is still ARGV[1].
return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call(ARGV[2], KEYS[1])
