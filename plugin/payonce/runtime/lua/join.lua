if has_no_workers() and (supervisor == '' or call('HGET', state, 'supervisor') ~= supervisor) then
  call('DEL', state)
end
renew_lease()
