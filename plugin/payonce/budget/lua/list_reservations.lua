return build_reply(call('HVALS', reservations_key))
