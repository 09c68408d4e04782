local response_id, max_invalidated = ARGV[FIRST_ARG], tonumber(ARGV[FIRST_ARG + 1])
-- Starts with a deletion, so that a server at `maxmemory` accepts the script.
call('SREM', invalidated_ids, response_id)
call('SADD', invalidated_ids, response_id)
if call('SCARD', invalidated_ids) >= max_invalidated then
  set_field('generation', new_generation)
  call('UNLINK', invalidated_ids)
end
-- "!" follows the space in ASCII.
local members = call('ZRANGEBYLEX', response_ids, '[' .. response_id, '(' .. response_id .. '!')
for _, member in ipairs(members) do
  drop_entry(member:sub(#response_id + 2))
end
return { dropped }
