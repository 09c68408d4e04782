local writer, record = ARGV[3], call('HGET', reservations_key, ARGV[4])
if record then
  local attempt = parse_attempt(record)
  call('HDEL', reservations_key, attempt.id)
  add_to_totals(attempt, 'held', '-' .. attempt.amount)
  delete_empty_accounts(attempt)
end
commit_write(writer)
return build_reply(call('HEXISTS', state_key, 'attempt ' .. ARGV[4]))
