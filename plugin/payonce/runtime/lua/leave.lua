call('ZREM', workers, worker)
if has_no_workers() and supervisor == '' then
  call('DEL', state)
end
