-- Returns whether each writer in ARGV[4..], given as id, epoch and sequence, has that checkpoint.
-- With `is_final`, a lower checkpoint marks the totals as lost.
local is_final = ARGV[3] == '1'
local may_be_trimmed = call('ZCARD', checkpoints_key) >= MAX_CHECKPOINTS
for index = 4, #ARGV, 3 do
  local checkpoint = tonumber(call('ZSCORE', checkpoints_key, ARGV[index]))
  local is_comparable = tonumber(ARGV[index + 1]) == epoch and (checkpoint or not may_be_trimmed)
  if is_comparable and (checkpoint or 0) < tonumber(ARGV[index + 2]) then
    if is_final then
      mark_lost()
    end
    return build_reply(0)
  end
end
return build_reply(1)
