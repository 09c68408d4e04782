-- Purge one batch of serial numbers from `first` to `last`. Returns the number of purged entries
-- and the remaining range. If `dry_run` is '1', it only counts them.
local kind, first, last, service, model, tenant, dry_run = unpack(ARGV, FIRST_ARG)
local order = response_order
if kind == 'vector' then
  order = vector_order
end
if last == '-1' then
  if dry_run ~= '1' then
    set_field('generation', new_generation)
  end
  last = call('HGET', index, 'serial')
end

-- A filter is "" to match any value, or "=" followed by the value to match.
local function matches_filters(key)
  local entry_models, entry_tenant = call('HGET', index, key):match('^%d+ %S* (%S*) (.*)')
  return (service == '' or service:sub(2) == key:match('^rc:([^:]*):'))
    and (model == '' or entry_models:find(model:sub(2), 1, true))
    and (tenant == '' or tenant:sub(2) == entry_tenant)
end

local batch = call('ZRANGEBYSCORE', order, first, last, 'WITHSCORES', 'LIMIT', 0, 200)
local purged = 0
for i = 1, #batch, 2 do
  local key = batch[i]
  if matches_filters(key) then
    if tonumber(call('ZSCORE', deadlines, key)) > now() then
      purged = purged + 1
    end
    if dry_run ~= '1' then
      drop_entry(key)
    end
  end
end
if #batch == 0 then
  return { dropped, purged }
end
return { dropped, purged, batch[#batch] + 1, last }
