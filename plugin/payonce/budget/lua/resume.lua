-- Runs first on each new connection of a worker, and returns the worker's checkpoint.
-- The caller passes 0 as `caller_changes`, so that this script handles a rollback.
local writer, last_changes, last_clock = ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5])
local min_checkpoint, last_sequence = tonumber(ARGV[6]), tonumber(ARGV[7])
local max_gap = tonumber(ARGV[8])

trim_checkpoints()
local checkpoint = tonumber(call('ZSCORE', checkpoints_key, writer)) or 0
if epoch == caller_epoch and (changes < last_changes or checkpoint < last_sequence) then
  if checkpoint < min_checkpoint or last_clock - clock > max_gap then
    mark_lost()
  else
    changes = math.max(changes, last_changes)
    save_metadata()
  end
end
return build_reply(checkpoint)
