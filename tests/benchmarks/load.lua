-- Arguments: body file, number of keys, number of tenants, first key, and "warmup" to send each once.
-- The body has one placeholder, replaced by the key index. With 0 keys, no request repeats.
local body_prefix, body_suffix, keys, tenants, first_key, is_warmup, head
local request_count, response_count = 0, 0

function init(args)
  local body = io.open(args[1], "rb"):read("*a")
  local offset = body:find("##########", 1, true)
  body_prefix, body_suffix = body:sub(1, offset - 1), body:sub(offset + 10)
  keys, tenants, first_key, is_warmup = tonumber(args[2]), tonumber(args[3]), tonumber(args[4]), args[5]
  head = "POST " .. wrk.path .. " HTTP/1.1\r\nHost: " .. wrk.host .. "\r\n"
    .. "Accept: application/json\r\nAccept-Encoding: gzip, deflate\r\nUser-Agent: OpenAI/Python\r\n"
    .. "X-Stainless-Lang: python\r\nX-Stainless-Retry-Count: 0\r\n"
    .. "Content-Type: application/json\r\nContent-Length: " .. #body .. "\r\n"
  for name, value in pairs(wrk.headers) do
    if name ~= "Host" then head = head .. name .. ": " .. value .. "\r\n" end
  end
  if is_warmup then
    function response(status)
      response_count = response_count + 1
      if status ~= 200 or response_count > keys + 32 then os.exit(status == 200 and 0 or 1) end
    end
  end
end

function request()
  request_count = request_count + 1
  local key = keys == 0 and request_count or is_warmup and request_count % keys or math.random(keys) - 1
  local credential = "Authorization: Bearer sk-tenant-" .. key % tenants .. "\r\n\r\n"
  if wrk.headers["Authorization"] then credential = "\r\n" end
  return head .. credential .. body_prefix .. string.format("%010d", first_key + key) .. body_suffix
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.status + errors.connect + errors.read + errors.write + errors.timeout
  print(string.format("result %d %d %d %d", summary.requests, summary.duration,
    latency:percentile(99), failed))
end
