CREATE TABLE public.payonce_attempt (
    schema bigint DEFAULT '1'::bigint,
    "time" text DEFAULT ''::text COLLATE pg_catalog."C",
    attempt_id text NOT NULL COLLATE pg_catalog."C",
    request_id text COLLATE pg_catalog."C",
    request_fingerprint text COLLATE pg_catalog."C",
    tenant text COLLATE pg_catalog."C",
    payers text[],
    key text COLLATE pg_catalog."C",
    "user" text COLLATE pg_catalog."C",
    team text COLLATE pg_catalog."C",
    org text COLLATE pg_catalog."C",
    end_user text COLLATE pg_catalog."C",
    tags text[],
    cohort text COLLATE pg_catalog."C",
    route_attempt bigint DEFAULT '1'::bigint,
    attempt_scope text DEFAULT 'upstream_call'::text COLLATE pg_catalog."C",
    is_fallback boolean,
    fallback_reason text COLLATE pg_catalog."C",
    provider text COLLATE pg_catalog."C",
    provider_family text COLLATE pg_catalog."C",
    endpoint_family text COLLATE pg_catalog."C",
    model_alias text COLLATE pg_catalog."C",
    model_id text COLLATE pg_catalog."C",
    prompt_version text COLLATE pg_catalog."C",
    prompt_builder_revision text COLLATE pg_catalog."C",
    stable_prefix_revision text COLLATE pg_catalog."C",
    stable_prefix_digest text COLLATE pg_catalog."C",
    status bigint,
    error_class text COLLATE pg_catalog."C",
    latency_ms double precision,
    cache_requested text DEFAULT 'none'::text COLLATE pg_catalog."C",
    cache_hint_sent text DEFAULT 'none'::text COLLATE pg_catalog."C",
    cache_state text DEFAULT 'cold_assumed'::text COLLATE pg_catalog."C",
    cache_outcome text DEFAULT 'unknown'::text COLLATE pg_catalog."C",
    cache_evidence_missing text[],
    previous_state_present boolean DEFAULT false,
    state_pointer_forwarded boolean DEFAULT false,
    usage_state text DEFAULT 'unavailable'::text COLLATE pg_catalog."C",
    usage_source text COLLATE pg_catalog."C",
    input_tokens bigint,
    output_tokens bigint,
    cache_read_tokens bigint,
    cache_write_tokens bigint,
    total_tokens bigint,
    raw_usage jsonb,
    usage_details jsonb,
    input_budget bigint,
    output_budget bigint,
    estimated_cost_usd text COLLATE pg_catalog."C",
    exposure_usd text COLLATE pg_catalog."C",
    cost_usd text COLLATE pg_catalog."C",
    cost_source text COLLATE pg_catalog."C",
    pricing_revision text COLLATE pg_catalog."C",
    settlement_state text DEFAULT 'pending'::text COLLATE pg_catalog."C",
    provider_response_id text COLLATE pg_catalog."C",
    host_request_id text COLLATE pg_catalog."C",
    would_refuse text COLLATE pg_catalog."C"
);
CREATE TABLE public.payonce_delivery (
    schema bigint DEFAULT '1'::bigint,
    "time" text DEFAULT ''::text COLLATE pg_catalog."C",
    request_id text NOT NULL COLLATE pg_catalog."C",
    request_fingerprint text COLLATE pg_catalog."C",
    tenant text COLLATE pg_catalog."C",
    key text COLLATE pg_catalog."C",
    "user" text COLLATE pg_catalog."C",
    team text COLLATE pg_catalog."C",
    org text COLLATE pg_catalog."C",
    end_user text COLLATE pg_catalog."C",
    tags text[],
    outcome text COLLATE pg_catalog."C",
    reason text COLLATE pg_catalog."C",
    accepted boolean DEFAULT false,
    entry_id text COLLATE pg_catalog."C",
    entry_age double precision,
    cohort text COLLATE pg_catalog."C",
    status bigint,
    latency_ms double precision,
    endpoint_family text COLLATE pg_catalog."C",
    model_alias text COLLATE pg_catalog."C",
    prompt_version text COLLATE pg_catalog."C",
    inputs bigint,
    inputs_reused bigint,
    reused_usd text COLLATE pg_catalog."C",
    would_hit boolean,
    reuse jsonb
);
CREATE TABLE public.payonce_entry (
    schema bigint DEFAULT '1'::bigint,
    "time" text DEFAULT ''::text COLLATE pg_catalog."C",
    entry_id text NOT NULL COLLATE pg_catalog."C",
    attempt_id text COLLATE pg_catalog."C",
    tenant text COLLATE pg_catalog."C",
    model_alias text COLLATE pg_catalog."C",
    bytes bigint DEFAULT '0'::bigint,
    deadline text DEFAULT ''::text COLLATE pg_catalog."C",
    revision text COLLATE pg_catalog."C"
);
CREATE TABLE public.payonce_note (
    name text NOT NULL,
    numbers bigint[] NOT NULL
);
CREATE TABLE public.payonce_reconciliation (
    schema bigint DEFAULT '1'::bigint,
    "time" text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C",
    attempt_id text NOT NULL COLLATE pg_catalog."C",
    settlement_state text COLLATE pg_catalog."C",
    source text NOT NULL COLLATE pg_catalog."C",
    cost_usd text COLLATE pg_catalog."C",
    input_tokens bigint,
    output_tokens bigint,
    cache_read_tokens bigint,
    cache_write_tokens bigint,
    pricing_revision text COLLATE pg_catalog."C"
);
INSERT INTO public.payonce_attempt VALUES (1, '2031-03-14T12:00:01.000Z', '44104702005acc205495ec5a', '155fcf307c644d9918dd02d3', 'e784df9c93e472097cd08473ca0a2a85', '204f6450ddcb972a90576dc34397fd79', NULL, 'f3c3e56b343f9886634301459afb5e81', '8f5548530e455f542b03ad81cbc00cdf', '5a7dc03b44e9e29f3068091815ca9d0b', NULL, NULL, '{0baa36f9db894f9af45c1e949b1682a4}', NULL, 1, 'host_call', false, NULL, NULL, 'openai', 'openai_chat', 'metered', 'metered', NULL, NULL, NULL, NULL, 200, NULL, 0.671, 'none', 'none', 'cold_assumed', 'unknown', NULL, false, false, 'reported', 'host_response', 10, 900, NULL, NULL, 910, '{"total_tokens": 910, "prompt_tokens": 10, "completion_tokens": 900}', NULL, 207, 1000, '1', NULL, '0.9', 'operator', 'policy:d6416e9149', 'settled', 'chatcmpl-1', NULL, NULL);
INSERT INTO public.payonce_attempt VALUES (1, '2031-03-14T12:00:05.000Z', '6759b9911ab2937530036324', '3bc99aa67cce1cbec0a0d9c1', 'd96557e6a3927929461c632017ad861d', '204f6450ddcb972a90576dc34397fd79', NULL, 'f3c3e56b343f9886634301459afb5e81', '8f5548530e455f542b03ad81cbc00cdf', '5a7dc03b44e9e29f3068091815ca9d0b', NULL, NULL, '{0baa36f9db894f9af45c1e949b1682a4}', NULL, 1, 'host_call', false, NULL, NULL, 'openai', 'openai_chat', 'metered', 'metered', NULL, NULL, NULL, NULL, 200, NULL, 0.382, 'none', 'none', 'unknown', 'unknown', NULL, false, false, 'unavailable', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 208, 1000, '1', '0.007', NULL, NULL, 'policy:d6416e9149', 'pending', 'chatcmpl-4', NULL, NULL);
INSERT INTO public.payonce_attempt VALUES (1, '2031-03-14T12:00:04.000Z', '749dbb7fe8ed77eeff5a48e5', '827f5f22c2d848140af62649', 'c29433a47e4c4b6c787aab712b4598ef', '204f6450ddcb972a90576dc34397fd79', NULL, 'f3c3e56b343f9886634301459afb5e81', '8f5548530e455f542b03ad81cbc00cdf', '5a7dc03b44e9e29f3068091815ca9d0b', NULL, NULL, '{0baa36f9db894f9af45c1e949b1682a4}', NULL, 1, 'host_call', false, NULL, NULL, 'openai', 'openai_chat', 'metered', 'metered', NULL, NULL, NULL, NULL, 200, NULL, 0.379, 'none', 'none', 'unknown', 'unknown', NULL, false, false, 'unavailable', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 208, 1000, '1', '0.007', NULL, NULL, 'policy:d6416e9149', 'pending', 'chatcmpl-3', NULL, NULL);
INSERT INTO public.payonce_attempt VALUES (1, '2031-03-14T12:00:03.000Z', 'a655ee970c363cd3f8eb86ef', '4fb76db769367c02111e4d1d', '9c90de7f3f46ed6f35bbd74cf2a33fbe', '204f6450ddcb972a90576dc34397fd79', NULL, 'f3c3e56b343f9886634301459afb5e81', '8f5548530e455f542b03ad81cbc00cdf', '5a7dc03b44e9e29f3068091815ca9d0b', NULL, NULL, '{0baa36f9db894f9af45c1e949b1682a4}', NULL, 1, 'host_call', false, NULL, NULL, 'openai', 'openai_chat', 'metered', 'metered', NULL, NULL, NULL, NULL, 200, NULL, 0.545, 'none', 'none', 'cold_assumed', 'unknown', NULL, false, false, 'reported', 'host_response', 10, 900, NULL, NULL, 910, '{"total_tokens": 910, "prompt_tokens": 10, "completion_tokens": 900}', NULL, 207, 1000, '1', NULL, '0.9', 'operator', 'policy:d6416e9149', 'settled', 'chatcmpl-2', NULL, NULL);
INSERT INTO public.payonce_attempt VALUES (1, '2031-03-14T12:00:06.000Z', 'b20cd60d8425646280e0af2a', 'c7968be8fd7fb5439c57ae0e', 'de278f7c3092bd501a4fa7b83ca909c4', '204f6450ddcb972a90576dc34397fd79', NULL, 'f3c3e56b343f9886634301459afb5e81', '8f5548530e455f542b03ad81cbc00cdf', '5a7dc03b44e9e29f3068091815ca9d0b', NULL, NULL, '{0baa36f9db894f9af45c1e949b1682a4}', NULL, 1, 'host_call', false, NULL, NULL, 'openai', 'openai_chat', 'metered', 'metered', NULL, NULL, NULL, NULL, 429, 'http_429', 0.326, 'none', 'none', 'unknown', 'unknown', NULL, false, false, 'unavailable', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 209, 1000, '1', NULL, NULL, NULL, 'policy:d6416e9149', 'released', NULL, NULL, NULL);
INSERT INTO public.payonce_attempt VALUES (1, '2031-03-14T12:00:07.000Z', 'cbe4c2caceb6e636be1cb65f', '1b827e30b8b84ff9e9186d83', '98752f8e5f86a7ab9a13e90c2e593ced', 'b1798e088bc5b2ffea8c4db696e9eebf', NULL, 'acb04f2be22a557a779be0ccffa541f7', '768fdcdffbd145222101267d855b30f8', 'c324dabc66ade69febcabf5dbe0f7d88', NULL, NULL, '{0baa36f9db894f9af45c1e949b1682a4}', NULL, 1, 'host_call', false, NULL, NULL, 'openai', 'openai_chat', 'metered', 'metered', NULL, NULL, NULL, NULL, 200, NULL, 0.408, 'none', 'none', 'cold_assumed', 'unknown', NULL, false, false, 'reported', 'host_response', 10, 100, NULL, NULL, 110, '{"total_tokens": 110, "prompt_tokens": 10, "completion_tokens": 100}', NULL, 208, 1000, '1', NULL, '0.1', 'operator', 'policy:d6416e9149', 'settled', 'chatcmpl-6', NULL, NULL);
INSERT INTO public.payonce_attempt VALUES (1, '2031-03-14T12:00:08.000Z', 'd7c1012d6e8f0ea9bcbfd8a3', 'cc786b888d27c00f6de644ee', 'c63ced97e188dcf68c7ec3c2de3c497a', '204f6450ddcb972a90576dc34397fd79', NULL, 'f3c3e56b343f9886634301459afb5e81', '8f5548530e455f542b03ad81cbc00cdf', '5a7dc03b44e9e29f3068091815ca9d0b', NULL, NULL, '{0baa36f9db894f9af45c1e949b1682a4}', NULL, 1, 'host_call', false, NULL, NULL, 'openai', 'openai_chat', 'metered', 'metered', NULL, NULL, NULL, NULL, NULL, 'budget_exceeded', NULL, 'none', 'none', 'cold_assumed', 'unknown', NULL, false, false, 'unavailable', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 209, 1000, '1', NULL, NULL, NULL, 'policy:d6416e9149', 'refused', NULL, NULL, NULL);
INSERT INTO public.payonce_delivery VALUES (1, '2031-03-14T12:00:01.000Z', '155fcf307c644d9918dd02d3', 'e784df9c93e472097cd08473ca0a2a85', '204f6450ddcb972a90576dc34397fd79', 'f3c3e56b343f9886634301459afb5e81', '8f5548530e455f542b03ad81cbc00cdf', '5a7dc03b44e9e29f3068091815ca9d0b', NULL, NULL, '{0baa36f9db894f9af45c1e949b1682a4}', 'miss', NULL, true, 'a0c745a76b4f9ee3d2aeae25', NULL, NULL, 200, 18.451, 'openai_chat', 'metered', NULL, NULL, NULL, NULL, NULL, '{"bytes": 288, "request": "604d231a3948f41f"}');
INSERT INTO public.payonce_delivery VALUES (1, '2031-03-14T12:00:05.000Z', '3bc99aa67cce1cbec0a0d9c1', 'd96557e6a3927929461c632017ad861d', '204f6450ddcb972a90576dc34397fd79', 'f3c3e56b343f9886634301459afb5e81', '8f5548530e455f542b03ad81cbc00cdf', '5a7dc03b44e9e29f3068091815ca9d0b', NULL, NULL, '{0baa36f9db894f9af45c1e949b1682a4}', 'miss', NULL, true, 'c6df13f1496df08b5a5bca96', NULL, NULL, 200, 6.874, 'openai_chat', 'metered', NULL, NULL, NULL, NULL, NULL, '{"bytes": 216, "request": "16c87be9aa7e8c69"}');
INSERT INTO public.payonce_delivery VALUES (1, '2031-03-14T12:00:02.000Z', '4ea88708d0c9a30ff8946a9a', 'e784df9c93e472097cd08473ca0a2a85', '204f6450ddcb972a90576dc34397fd79', 'f3c3e56b343f9886634301459afb5e81', '8f5548530e455f542b03ad81cbc00cdf', '5a7dc03b44e9e29f3068091815ca9d0b', NULL, NULL, '{0baa36f9db894f9af45c1e949b1682a4}', 'hit', NULL, true, 'a0c745a76b4f9ee3d2aeae25', 1, NULL, 200, 3.281, 'openai_chat', 'metered', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.payonce_delivery VALUES (1, '2031-03-14T12:00:03.000Z', '4fb76db769367c02111e4d1d', '9c90de7f3f46ed6f35bbd74cf2a33fbe', '204f6450ddcb972a90576dc34397fd79', 'f3c3e56b343f9886634301459afb5e81', '8f5548530e455f542b03ad81cbc00cdf', '5a7dc03b44e9e29f3068091815ca9d0b', NULL, NULL, '{0baa36f9db894f9af45c1e949b1682a4}', 'miss', NULL, true, '8d5fc6a031de9aa041180f7e', NULL, NULL, 200, 7.712, 'openai_chat', 'metered', NULL, NULL, NULL, NULL, NULL, '{"bytes": 288, "request": "9f58dfac663c958f"}');
INSERT INTO public.payonce_delivery VALUES (1, '2031-03-14T12:00:04.000Z', '827f5f22c2d848140af62649', 'c29433a47e4c4b6c787aab712b4598ef', '204f6450ddcb972a90576dc34397fd79', 'f3c3e56b343f9886634301459afb5e81', '8f5548530e455f542b03ad81cbc00cdf', '5a7dc03b44e9e29f3068091815ca9d0b', NULL, NULL, '{0baa36f9db894f9af45c1e949b1682a4}', 'miss', NULL, true, '7c56f8ee78ffe649f232b209', NULL, NULL, 200, 8.704, 'openai_chat', 'metered', NULL, NULL, NULL, NULL, NULL, '{"bytes": 216, "request": "16d66328d75a9af8"}');
INSERT INTO public.payonce_delivery VALUES (1, '2031-03-14T12:00:06.000Z', 'c7968be8fd7fb5439c57ae0e', 'de278f7c3092bd501a4fa7b83ca909c4', '204f6450ddcb972a90576dc34397fd79', 'f3c3e56b343f9886634301459afb5e81', '8f5548530e455f542b03ad81cbc00cdf', '5a7dc03b44e9e29f3068091815ca9d0b', NULL, NULL, '{0baa36f9db894f9af45c1e949b1682a4}', 'miss', 'error', false, NULL, NULL, NULL, 429, 6.742, 'openai_chat', 'metered', NULL, NULL, NULL, NULL, NULL, '{"barred": "error"}');
INSERT INTO public.payonce_delivery VALUES (1, '2031-03-14T12:00:07.000Z', '1b827e30b8b84ff9e9186d83', '98752f8e5f86a7ab9a13e90c2e593ced', 'b1798e088bc5b2ffea8c4db696e9eebf', 'acb04f2be22a557a779be0ccffa541f7', '768fdcdffbd145222101267d855b30f8', 'c324dabc66ade69febcabf5dbe0f7d88', NULL, NULL, '{0baa36f9db894f9af45c1e949b1682a4}', 'miss', NULL, true, 'a0d447bb507f4c4768f1c0e3', NULL, NULL, 200, 19.103, 'openai_chat', 'metered', NULL, NULL, NULL, NULL, NULL, '{"bytes": 288, "request": "b20a2a3fc230e9f2"}');
INSERT INTO public.payonce_delivery VALUES (1, '2031-03-14T12:00:08.000Z', 'cc786b888d27c00f6de644ee', 'c63ced97e188dcf68c7ec3c2de3c497a', '204f6450ddcb972a90576dc34397fd79', 'f3c3e56b343f9886634301459afb5e81', '8f5548530e455f542b03ad81cbc00cdf', '5a7dc03b44e9e29f3068091815ca9d0b', NULL, NULL, '{0baa36f9db894f9af45c1e949b1682a4}', 'refused', 'budget_exceeded', false, NULL, NULL, NULL, 402, 3.63, 'openai_chat', 'metered', NULL, NULL, NULL, NULL, NULL, '{"barred": "error"}');
INSERT INTO public.payonce_entry VALUES (1, '2031-03-14T12:00:04.000Z', '7c56f8ee78ffe649f232b209', '749dbb7fe8ed77eeff5a48e5', '204f6450ddcb972a90576dc34397fd79', 'metered', 216, '2031-03-14T13:00:04.000Z', NULL);
INSERT INTO public.payonce_entry VALUES (1, '2031-03-14T12:00:03.000Z', '8d5fc6a031de9aa041180f7e', 'a655ee970c363cd3f8eb86ef', '204f6450ddcb972a90576dc34397fd79', 'metered', 288, '2031-03-14T13:00:03.000Z', NULL);
INSERT INTO public.payonce_entry VALUES (1, '2031-03-14T12:00:01.000Z', 'a0c745a76b4f9ee3d2aeae25', '44104702005acc205495ec5a', '204f6450ddcb972a90576dc34397fd79', 'metered', 288, '2031-03-14T13:00:01.000Z', NULL);
INSERT INTO public.payonce_entry VALUES (1, '2031-03-14T12:00:05.000Z', 'c6df13f1496df08b5a5bca96', '6759b9911ab2937530036324', '204f6450ddcb972a90576dc34397fd79', 'metered', 216, '2031-03-14T13:00:05.000Z', NULL);
INSERT INTO public.payonce_entry VALUES (1, '2031-03-14T12:00:07.000Z', 'a0d447bb507f4c4768f1c0e3', 'cbe4c2caceb6e636be1cb65f', 'b1798e088bc5b2ffea8c4db696e9eebf', 'metered', 288, '2031-03-14T13:00:07.000Z', NULL);
INSERT INTO public.payonce_note VALUES ('secret 2031-03-14 0fc665365ca42bd51d8df9c6f57360beb29ad23cdb11fc3c0d2fd450008631e1', '{}');
INSERT INTO public.payonce_note VALUES ('budgets d59bc1891ae368d55589b1d3e9d5e389', '{1799500879153,14}');
INSERT INTO public.payonce_reconciliation VALUES (1, '2027-01-09T13:21:23.978Z', '749dbb7fe8ed77eeff5a48e5', 'settled', 'file', '0.25', NULL, NULL, NULL, NULL, NULL);
ALTER TABLE ONLY public.payonce_attempt
    ADD CONSTRAINT payonce_attempt_pkey PRIMARY KEY (attempt_id);
ALTER TABLE ONLY public.payonce_delivery
    ADD CONSTRAINT payonce_delivery_pkey PRIMARY KEY (request_id);
ALTER TABLE ONLY public.payonce_entry
    ADD CONSTRAINT payonce_entry_pkey PRIMARY KEY (entry_id);
ALTER TABLE ONLY public.payonce_note
    ADD CONSTRAINT payonce_note_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.payonce_reconciliation
    ADD CONSTRAINT payonce_reconciliation_pkey PRIMARY KEY (attempt_id, "time", source);
CREATE INDEX payonce_attempt_time_idx ON public.payonce_attempt USING btree ("time");
CREATE INDEX payonce_delivery_time_idx ON public.payonce_delivery USING btree ("time");
CREATE INDEX payonce_entry_time_idx ON public.payonce_entry USING btree ("time");
CREATE INDEX payonce_reconciliation_time_idx ON public.payonce_reconciliation USING btree ("time");
