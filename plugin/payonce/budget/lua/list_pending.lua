return build_reply(call('HSCAN', state_key, ARGV[3], 'MATCH', 'attempt *', 'COUNT', 1000))
