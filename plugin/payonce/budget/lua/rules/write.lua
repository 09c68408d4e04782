-- Updates rules, or restores a revision that the server lost. An empty value deletes its rule.
local rules, restored_revision = KEYS[1], tonumber(ARGV[1])
local revision = tonumber(call('HGET', rules, 'revision')) or 0
if restored_revision == 0 then
  revision = math.max(revision + 1, now())
elseif restored_revision > revision then
  revision = restored_revision
  call('DEL', rules)
else
  return
end
call('HSET', rules, 'revision', revision)
for key, rule in pairs(cjson.decode(ARGV[2])) do
  if rule == '' then
    call('HDEL', rules, key)
  else
    call('HSET', rules, key, rule)
  end
end
