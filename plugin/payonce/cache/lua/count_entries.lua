local size = call('ZCARD', response_order)
for _, key in ipairs(list_expired(10000)) do
  if call('ZSCORE', response_order, key) then
    size = size - 1
  end
end
return { dropped, size }
