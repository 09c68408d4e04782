-- As in get.lua, only indexed entries are served.
local index_records = redis.call('HMGET', KEYS[1], unpack(ARGV))
local values = redis.call('MGET', unpack(KEYS, 2))
for i = 1, #ARGV do
  values[i] = index_records[i] and values[i]
end
return values
