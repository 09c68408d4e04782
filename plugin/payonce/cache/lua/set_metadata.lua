set_item(ARGV[2])
