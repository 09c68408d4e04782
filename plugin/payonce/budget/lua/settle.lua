local writer, only_from = ARGV[3], ARGV[4]

local function join_model_names(names, other_names)
  if names == ANY_MODEL then
    return other_names
  elseif other_names == ANY_MODEL and names ~= '' then
    return names
  end
  for name in other_names:gmatch('[^\n]+') do
    if names == '' then
      names = name
    elseif not ('\n' .. names .. '\n'):find('\n' .. name .. '\n', 1, true) then
      names = names .. '\n' .. name
    end
  end
  return names
end

local function settle_attempt(state, attempt)
  local amount, owner, record_json, models = attempt.amount, attempt.owner,
    attempt.record_json, attempt.models
  local old_state, stored = find_attempt(attempt)
  -- Only crash recovery names an owner. The owner's own exposure replaces that estimate.
  local replaces_estimate = old_state == 'pending' and stored.owner ~= '' and owner == ''
  if old_state == 'final' or (old_state == state and not replaces_estimate) then
    return 0
  elseif only_from ~= 'any' and not (old_state and only_from:find(old_state)) then
    return 0
  elseif stored then
    attempt = stored
    call('HDEL', reservations_key, attempt.id)
    call('HDEL', state_key, attempt.name)
    add_to_totals(attempt, old_state, '-' .. attempt.amount)
    if models ~= '' and models ~= attempt.models then
      delete_empty_accounts(attempt)
      attempt.models, attempt.accounts = join_model_names(attempt.models, models), nil
    end
  end
  if state == 'pending' then
    local reservation = { attempt.id, attempt.day, attempt.payers, 0, owner, 0,
      record_json, attempt.models }
    call('HSET', state_key, attempt.name, cjson.encode({ amount, reservation }))
  end
  add_to_totals(attempt, state, amount)
  if stored and tonumber(amount) == 0 then
    delete_empty_accounts(attempt)
  end
  call('ZADD', expiry_key, clock + RETENTION[state], attempt.name)
  return 1
end

local changed_count = 0
for i = 5, #ARGV, 2 do
  changed_count = changed_count + settle_attempt(ARGV[i], parse_attempt(ARGV[i + 1]))
end
commit_write(writer)
return build_reply(changed_count)
