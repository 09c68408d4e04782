-- The prelude of every budget script. It validates the stored state and defines shared functions.
--   state_key         hash of the totals, the pending attempts and the metadata
--   reservations_key  hash of the open reservations
--   expiry_key        attempts and accounts by expiry time; an attempt found only here is final
--   checkpoints_key   writers by the value of `changes` after their last write
-- An account is 'PERIOD SCOPE'. Its sub-account for a model is 'PERIOD SCOPE|MODELS'.
-- Scope '*' is the total budget, and scope '?' is all unauthenticated callers. Scope 'DIGEST@HH' is
-- one hour of its day. Scope '~DIGEST' never resets, so its PERIOD is empty.
local state_key, reservations_key, expiry_key, checkpoints_key = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local MAX_CHECKPOINTS = 10000
local VERSION, HOUR, DAY = 1, 3600e3, 86400e3
local RETENTION = { settled = HOUR, released = HOUR, pending = 35 * DAY, account = 40 * DAY }
local FIELD_PREFIX = { settled = 'spent ', held = 'held ', pending = 'pending ' }

-- `epoch` identifies one generation of the totals, and `changes` counts the writes. `clock` is the
-- logical time in milliseconds that maintenance.lua advances. `shape` stores `get_key_sizes()`.
local version, epoch, changes, clock, key_sizes, status = unpack(
  call('HMGET', state_key, 'version', 'epoch', 'changes', 'clock', 'shape', 'status')
)
if version and tonumber(version) > VERSION then
  return redis.error_reply('ERR a newer payonce wrote these budgets')
end
epoch, changes, clock = tonumber(epoch), tonumber(changes), tonumber(clock) or 0

local function get_key_sizes()
  return call('HLEN', reservations_key) .. ' ' .. call('ZCARD', expiry_key)
end

local function save_metadata()
  call('HSET', state_key, 'version', VERSION, 'epoch', epoch, 'changes', changes, 'clock', clock,
    'shape', get_key_sizes(), 'status', status)
end

-- Once a script has run this command, a server at `maxmemory` accepts its further writes.
local function trim_checkpoints()
  call('ZREMRANGEBYRANK', checkpoints_key, 0, -MAX_CHECKPOINTS - 1)
end

local function commit_write(writer)
  trim_checkpoints()
  changes = changes + 1
  call('ZADD', checkpoints_key, changes, writer)
  save_metadata()
end

local caller_epoch, caller_changes = tonumber(ARGV[1]), tonumber(ARGV[2])

local function mark_lost()
  epoch, status = math.max(epoch, caller_epoch + 1), 'lost'
  save_metadata()
end

-- `status` is new, rebuilt, rebuilding or lost. Only a rebuild may advance the epoch. A later
-- epoch with status 'new' means that the state was deleted and another machine recreated it.
if not version then
  epoch, changes, key_sizes, status = now(), 0, '0 0', 'new'
  if caller_epoch > 0 or key_sizes ~= get_key_sizes() then
    epoch, status = math.max(epoch, caller_epoch + 1), 'lost'
  end
  save_metadata()
elseif key_sizes ~= get_key_sizes()
  or epoch < caller_epoch
  or (epoch == caller_epoch and changes < caller_changes)
  or (epoch > caller_epoch and caller_epoch > 0 and status == 'new')
then
  mark_lost()
end
local is_lost = status == 'lost' or status == 'rebuilding'

local function build_reply(result)
  return { epoch, changes, clock, result }
end

local function get_totals(account)
  local values = call('HMGET', state_key, 'spent ' .. account, 'held ' .. account,
    'pending ' .. account)
  return { values[1] or '0', values[2] or '0', values[3] or '0' }
end

-- Returns a table whose keys are the models of the sub-accounts of `account`.
local function get_account_models(account)
  return cjson.decode(call('HGET', state_key, 'models ' .. account) or '{}')
end

-- The value of `ANY_MODEL` in config/budget_rule.py.
local ANY_MODEL = 'ANY'

local function matches_models(patterns, models)
  if models == ANY_MODEL then
    return true
  end
  for name in models:gmatch('[^\n]+') do
    for _, pattern in ipairs(patterns) do
      if name:find(pattern) then
        return true
      end
    end
  end
  return false
end

-- `limit` is { accounts, amount, model patterns }. Returns the totals of each matching account.
local function get_limit_totals(limit)
  local rows, patterns = {}, limit[3]
  for _, account in ipairs(limit[1]) do
    if #patterns == 0 then
      rows[#rows + 1] = get_totals(account)
    else
      for models in pairs(get_account_models(account)) do
        if matches_models(patterns, models) then
          rows[#rows + 1] = get_totals(account .. '|' .. models)
        end
      end
    end
  end
  return rows
end

local function parse_attempt(record)
  local amount, reservation = unpack(cjson.decode(record))
  return {
    amount = amount, id = reservation[1], name = 'attempt ' .. reservation[1],
      day = reservation[2], payers = reservation[3],
    owner = reservation[5] or '', record_json = reservation[7] or '', models = reservation[8] or '',
  }
end

-- Returns the stored state, if any, and the stored attempt unless the state is final.
local function find_attempt(attempt)
  local record = call('HGET', reservations_key, attempt.id)
  if record then
    return 'held', parse_attempt(record)
  end
  record = call('HGET', state_key, attempt.name)
  if record then
    return 'pending', parse_attempt(record)
  end
  return call('ZSCORE', expiry_key, attempt.name) and 'final'
end

-- Returns the accounts that `attempt` is charged to, and the parent of each sub-account by index.
local function get_accounts(attempt)
  if not attempt.accounts then
    local accounts, parents = {}, {}
    local day_and_month = { attempt.day, attempt.day:sub(1, 7) }
    for _, scope in ipairs({ '*', unpack(attempt.payers) }) do
      local periods = scope:sub(1, 1) == '~' and { '' }
        or scope:sub(-3, -3) == '@' and { attempt.day }
        or day_and_month
      for _, period in ipairs(periods) do
        local account = period .. ' ' .. scope
        accounts[#accounts + 1] = account
        if attempt.models ~= '' and scope ~= '?' and scope ~= '*' then
          accounts[#accounts + 1] = account .. '|' .. attempt.models
          parents[#accounts] = account
        end
      end
    end
    attempt.accounts, attempt.parents = accounts, parents
  end
  return attempt.accounts, attempt.parents
end

local function set_model_listed(account, models, is_listed)
  local listed = get_account_models(account)
  listed[models] = is_listed or nil
  call('HSET', state_key, 'models ' .. account, cjson.encode(listed))
end

local function delete_entry(name)
  call('HDEL', state_key, name, 'spent ' .. name, 'held ' .. name, 'pending ' .. name,
    'models ' .. name)
  call('ZREM', expiry_key, name)
end

-- Sets the expiry of new accounts, renews that of accounts with no period, and lists new
-- sub-accounts in their parents.
local function register_accounts(attempt)
  local accounts, parents = get_accounts(attempt)
  local args, time = {}, string.format('%.0f', clock + RETENTION.account)
  for index, account in ipairs(accounts) do
    args[2 * index - 1], args[2 * index] = time, account
    if account:sub(1, 2) == ' ~' then
      call('ZADD', expiry_key, 'XX', time, account)
    end
  end
  if call('ZADD', expiry_key, 'NX', unpack(args)) > 0 then
    for _, parent in pairs(parents) do
      set_model_listed(parent, attempt.models, true)
    end
  end
end

-- `amount` is a string that HINCRBY adds in 64 bits. Lua's numbers have only 53 bits of precision.
local function add_to_totals(attempt, state, amount)
  local prefix, number = FIELD_PREFIX[state], tonumber(amount)
  if not prefix or number == 0 then
    return
  end
  local may_be_new = false
  for _, account in ipairs((get_accounts(attempt))) do
    if call('HINCRBY', state_key, prefix .. account, amount) == number then
      may_be_new = true
    end
  end
  if may_be_new then
    register_accounts(attempt)
  end
end

-- Prevents invalid keys and model names from accumulating.
local function delete_empty_accounts(attempt)
  local accounts, parents = get_accounts(attempt)
  for index, account in ipairs(accounts) do
    if table.concat(get_totals(account)) == '000' then
      delete_entry(account)
      local parent = parents[index]
      if parent and call('HEXISTS', state_key, 'models ' .. parent) == 1 then
        set_model_listed(parent, attempt.models, false)
      end
    end
  end
end
