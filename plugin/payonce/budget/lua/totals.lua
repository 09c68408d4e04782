if is_lost then
  return build_reply('lost')
end
local values = {}
for index, limit in ipairs(cjson.decode(ARGV[3])) do
  values[index] = get_limit_totals(limit)
end
return build_reply(values)
