for i = FIRST_ARG, #ARGV do
  drop_entry(ARGV[i])
end
return { dropped }
