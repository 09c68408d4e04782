local call = redis.call

-- The server's time in milliseconds, which is the same for every client machine.
local function now()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end
