-- A queue has one byte for each sample index. ARGV[2] is the initial queue.
local queue = call('HGET', metadata, name)
if not queue or #queue ~= #ARGV[2] then
  queue = ARGV[2]
end
set_item(queue:sub(2) .. queue:sub(1, 1))
return queue:byte(1)
