-- Returns a hexadecimal field without its leading zeros, or '' if the server does not provide it.
local function read_info_field(section, name)
  local info = redis.pcall('INFO', section)
  return type(info) == 'string' and info:match('\n' .. name .. ':0*(%x*)') or ''
end

-- The server may have lost acknowledged writes unless this id is a prefix of an earlier one.
-- A restart changes `run_id`, and a promotion sets `master_replid2`, which becomes zeros when the
-- backlog expires. `master_replid` is unsuitable: it also changes when the first replica attaches.
local function get_primary_id()
  return read_info_field('server', 'run_id') .. read_info_field('replication', 'master_replid2')
end
