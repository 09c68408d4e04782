-- Begins a rebuild, and returns the epoch that identifies it.
call('UNLINK', state_key, expiry_key, checkpoints_key)
for _, record in ipairs(call('HVALS', reservations_key)) do
  local attempt = parse_attempt(record)
  add_to_totals(attempt, 'held', attempt.amount)
end
epoch, changes, status = math.max(now(), epoch + 1), 0, 'rebuilding'
save_metadata()
return build_reply(epoch)
