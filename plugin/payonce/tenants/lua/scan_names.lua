-- Returns the next cursor and one page of (digest, JSON) pairs. ARGV: the cursor, then search terms.
-- A pair matches a term that is its digest or a substring of its JSON.
local cursor, fields = unpack(redis.call('HSCAN', KEYS[1], ARGV[1], 'COUNT', 1000))
local matches = {}
for i = 1, #fields, 2 do
  local digest, json = fields[i], fields[i + 1]
  for j = 2, #ARGV do
    if digest == ARGV[j] or json:find(ARGV[j], 1, true) then
      matches[#matches + 1], matches[#matches + 2] = digest, json
      break
    end
  end
end
return { cursor, matches }
