-- Returns the agreed secret, or '' if it is another one of which only the checksum is stored.
local local_secret, local_since, is_private = ARGV[1], tonumber(ARGV[2]), ARGV[3] == '1'
local secret, since, checksum = unpack(call('HMGET', KEYS[1], 'secret', 'since', 'checksum'))
local local_checksum = redis.sha1hex(local_secret)
if not (secret or checksum) or (local_since and local_since < tonumber(since)) then
  since = local_since or now()
  call('HSET', KEYS[1], 'since', since)
  if checksum ~= local_checksum then
    secret, checksum = local_secret, false
    if not is_private then
      call('HDEL', KEYS[1], 'checksum')
      call('HSET', KEYS[1], 'secret', secret)
    end
  end
end
if not checksum and not (is_private and secret == local_secret) then
  return { secret, since }
end
if not checksum then
  checksum = local_checksum
  call('HSET', KEYS[1], 'checksum', checksum)
end
-- A worker of an earlier release writes the secret back for as long as it runs.
if secret then
  call('HDEL', KEYS[1], 'secret')
end
return { checksum == local_checksum and local_secret or '', since }
