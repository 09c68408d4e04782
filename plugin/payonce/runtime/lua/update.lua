-- The worker's `last_fields` restore `state` if the server has lost it, and each config field
-- whose revision a failover has rolled back.
local last_fields, config, counts = unpack(cjson.decode(ARGV[3]))
local is_missing = call('EXISTS', state) == 0
if worker ~= '' then
  renew_lease()
end

local function get_revision(name)
  return tonumber(call('HGET', state, 'revision:' .. name)) or 0
end

for name, value in pairs(last_fields) do
  local revision = last_fields['revision:' .. name]
  if is_missing then
    call('HSET', state, name, value)
  elseif revision and tonumber(revision) > get_revision(name) then
    call('HSET', state, name, value, 'revision:' .. name, revision)
  end
end
for name, value in pairs(config) do
  call('HSET', state, name, value, 'revision:' .. name, math.max(get_revision(name) + 1, now()))
end
for name, count in pairs(counts) do
  call('HINCRBY', state, name, count)
end
return { call('HGETALL', state), call('ZCOUNT', workers, now() + 1, '+inf') }
