local writer, attempt, limits = ARGV[3], parse_attempt(ARGV[4]), cjson.decode(ARGV[5])
local rank, claim_ttl = tonumber(ARGV[6]), tonumber(ARGV[7])
local amount = tonumber(attempt.amount)
if is_lost and #limits > 0 then
  return build_reply('lost')
end

-- Returns the rank and amount of a waiting attempt's claim on the total budget.
local function get_active_claim()
  local claim = call('HGET', state_key, 'claim')
  if claim then
    local claim_rank, claim_amount, created_at = claim:match('(%S+) (%S+) (%S+)')
    if math.abs(now() - created_at) < claim_ttl then
      return tonumber(claim_rank), tonumber(claim_amount)
    end
    call('HDEL', state_key, 'claim')
  end
end

local claim_rank, claimed_amount
if rank then
  claim_rank, claimed_amount = get_active_claim()
end
local must_yield = claim_rank and claim_rank < rank

local values, is_within_limits, may_claim = {}, true, rank and not must_yield
for index, limit in ipairs(limits) do
  values[index] = get_limit_totals(limit)
  -- A sum is rounded only above 2^53, which is above every limit.
  local available_amount, held = limit[2] - amount, 0
  for _, row in ipairs(values[index]) do
    available_amount = available_amount - row[1] - row[3]
    held = held + row[2]
  end
  local is_total = limit[1][1]:sub(-1) == '*'
  if is_total and must_yield then
    held = held + claimed_amount
  end
  if held > available_amount then
    is_within_limits = false
    may_claim = may_claim and is_total and available_amount >= 0
  end
end

if find_attempt(attempt) then
  commit_write(writer)
  return build_reply({ 1, values })
elseif not is_within_limits then
  if may_claim then
    local new_claim_amount = claim_rank == rank and math.max(amount, claimed_amount) or amount
    call('HSET', state_key, 'claim', string.format('%.0f %.0f %.0f', rank, new_claim_amount, now()))
  end
  return build_reply({ 0, values })
end
if claim_rank and claim_rank == rank and amount >= claimed_amount then
  call('HDEL', state_key, 'claim')
end
call('HSET', reservations_key, attempt.id, ARGV[4])
add_to_totals(attempt, 'held', attempt.amount)
commit_write(writer)
return build_reply({ 1, values })
