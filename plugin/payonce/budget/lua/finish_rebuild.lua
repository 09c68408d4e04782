-- Ends a rebuild, unless the totals were lost again or a later rebuild has started.
if status ~= 'rebuilding' or epoch ~= tonumber(ARGV[3]) then
  return build_reply('lost')
end
changes, status = changes + 1, 'rebuilt'
save_metadata()
return build_reply(0)
