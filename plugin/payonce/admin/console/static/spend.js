// The ledger's panels: totals, timeline, spend by name, and miss reasons.

const OVERVIEW_PANELS = ["timeline", "names", "models", "misses"];
// The groupings that each table offers, by the id of its panel.
const GROUPINGS = {
  names: Object.keys(LEVELS).filter((level) => !["model", "provider"].includes(level)),
  models: ["model", "provider"],
};

let latestOverview = null;

function createNoTrafficState() {
  if (FILTER_KEYS.some((key) => readView()[key])) {
    return createEmptyState("No requests match", "Remove a filter, or select another range.");
  }
  return createEmptyState(
    "No requests in this range",
    "They show here a few seconds after they are made.",
  );
}

function drawOverview({ figures: data, error }) {
  latestOverview = data;
  if (!data) selectedIndex = null;
  drawTotals(data);
  if (data) {
    recordNames(data);
    drawTimeline(data);
    drawSpendTables();
    drawMisses(data);
    return;
  }
  for (const id of Object.keys(GROUPINGS)) drawPanel(`${id}-levels`, [], () => []);
  for (const id of OVERVIEW_PANELS) {
    if (error) drawFailure(id, error);
    else drawLoading(id, "Reading the ledger…");
  }
}

function recordNames({ by }) {
  for (const [level, rows] of Object.entries(by)) {
    const pairs = rows.filter((row) => row.group[0]).map((row) => [row.group[0], row.keys[0]]);
    suggestions.set(level, [...new Set(pairs.map(([name]) => name))]);
    for (const [name, key] of pairs) filterLabels.set(`${level}:${key}`, name);
  }
}

function drawTotals(data) {
  const { total, saving } = data ?? {};
  const createCard = (title, [value, caption], tone = "") =>
    createElement(
      "div.card",
      createElement("h2", title),
      createElement(`p.figure.${tone}`, value),
      createElement("p.note", caption),
    );
  const placeholder = ["–", "\u00a0"];
  drawPanel("totals", [total, saving], () => [
    createCard("Spent", total ? formatSpent(total) : placeholder),
    createCard(
      "Saved",
      total ? formatSaved(total, saving) : placeholder,
      Number(saving?.net_usd) > 0 ? "good" : "",
    ),
    createCard("Hit rate", total ? formatHitRate(total) : placeholder),
    createCard("Pending", total ? formatPending(total) : placeholder),
  ]);
}

function formatSpent({ cost_usd, estimated_usd, requests, unpriced_attempts }) {
  const exclusion = unpriced_attempts
    ? `, without ${formatPlural(unpriced_attempts, "call")} with no price`
    : "";
  const estimates = Number(estimated_usd) ? `; ${formatDollars(estimated_usd)} is estimated` : "";
  const link = createViewLink({ page: 1 }, formatPlural(requests, "request"));
  return [formatDollars(cost_usd), ["on ", link, exclusion, estimates]];
}

// The part of a row's cost that `payonce reconcile --settle` closed at its exposure.
function createEstimateNote({ estimated_usd }) {
  if (!Number(estimated_usd)) return null;
  return createElement("div.note", `${formatDollars(estimated_usd)} estimated`);
}

function formatSaved({ saved_usd }, { method, net_usd, share_of_baseline, uncounted_reuses }) {
  const saved = formatDollars(net_usd);
  if (method === "cohort") return [saved, "estimated against the baseline cohort"];
  if (saved_usd === null) return ["unknown", "the reused responses have no known cost"];
  if (uncounted_reuses)
    return [saved, `without ${formatPlural(uncounted_reuses, "reuse")} of unknown worth`];
  if (!share_of_baseline) return [saved, "by reusing responses"];
  return [saved, `${formatRate(share_of_baseline)} of what it would have cost`];
}

function formatHitRate({ hits, would_hit, eligible_lookups }) {
  const observed = would_hit ? `; ${formatCount(would_hit)} more would have hit` : "";
  const link = createViewLink({ outcome: "hit" }, formatPlural(hits, "hit"));
  return [
    eligible_lookups ? formatRate(hits / eligible_lookups) : "–",
    [link, ` in ${formatPlural(eligible_lookups, "lookup")}${observed}`],
  ];
}

function formatPending({ pending_usd, pending_attempts }) {
  return [
    formatDollars(pending_usd),
    `estimated, for ${formatPlural(pending_attempts, "call")} of unknown cost`,
  ];
}

function drawTimeline({ total, timeline, periods, period }) {
  getById("export-timeline").onclick = ({ target }) => exportCsv(target, period);
  drawPanel("timeline", [timeline, periods], () => {
    if (!timeline.length) return createNoTrafficState();
    if (!SERIES.some(([, , key]) => Number(total[key]))) {
      return createEmptyState("No known cost in this range", "A model needs a price to show here.");
    }
    const rows = new Map(timeline.map((row) => [row.group[0], row]));
    const emptyRow = { requests: 0, cost_usd: 0, pending_usd: 0, saved_usd: 0 };
    const isOneYear = periods[0].slice(0, 4) === periods.at(-1).slice(0, 4);
    const buckets = periods.map((label) => ({
      ...(rows.get(label) ?? emptyRow),
      label: period === "hour" ? formatHour(label) : formatPeriod(label, DAY),
      title: formatPeriod(label, isOneYear ? DAY : undefined),
      open: () => changeView({ [period]: label }),
    }));
    return createChart(buckets);
  });
}

function drawSpendTables() {
  if (latestOverview) for (const id of Object.keys(GROUPINGS)) drawSpendTable(id, latestOverview);
}

// The view stores the selected grouping under the key `id`.
function drawSpendTable(id, data) {
  const levels = GROUPINGS[id].filter((level) => data.by[level].some((row) => row.group[0]));
  const level = levels.find((each) => each === readView()[id]) ?? levels[0];
  const choices = getById(`${id}-levels`);
  drawPanel(choices.id, levels, () =>
    levels.map((value) =>
      createElement(
        "label",
        createElement("input", { type: "radio", name: id, value, "data-key": value }),
        LEVELS[value],
      ),
    ),
  );
  choices.onchange = ({ target }) => changeView({ [id]: target.value });
  getById(`export-${id}`).onclick = ({ target }) => exportCsv(target, level ?? GROUPINGS[id][0]);
  if (!level) {
    const hasTraffic = data.timeline.length > 0;
    return drawPanel(id, hasTraffic, () =>
      hasTraffic ? createEmptyState("No names are recorded") : createNoTrafficState(),
    );
  }
  choices.querySelector(`[value=${level}]`).checked = true;

  const rows = data.by[level];
  const maxAmount = Math.max(...rows.map((row) => Number(row.cost_usd) + Number(row.saved_usd)));
  function createName({ group: [name], keys: [key] }) {
    const label = name ?? createElement("span.soft", `No ${LEVELS[level].toLowerCase()}`);
    return key ? createViewLink({ [level]: key }, label) : label;
  }
  const columns = [
    [LEVELS[level], "name", createName],
    [
      "",
      "optional",
      (row) =>
        createMeter(["spent", row.cost_usd / maxAmount], ["saved", row.saved_usd / maxAmount]),
    ],
    ["Requests", "amount.optional", (row) => formatCount(row.requests)],
    [
      "Hit rate",
      "amount",
      (row) => (row.eligible_lookups ? formatRate(row.hits / row.eligible_lookups) : "–"),
    ],
    ["Spent", "amount", (row) => [formatDollars(row.cost_usd), createEstimateNote(row)]],
    [
      "Saved",
      "amount",
      (row) =>
        createElement(
          Number(row.saved_usd) ? "span.good" : "span.soft",
          formatDollars(row.saved_usd),
        ),
    ],
  ];
  const unlisted = data.unlisted[level];
  drawList(
    id,
    rows,
    6,
    (visible) => [
      createTable(columns, visible),
      level === "tag" &&
        createElement("p.note", "A request with several tags counts under each of them."),
      unlisted > 0 &&
        visible.length === rows.length &&
        createElement("p.note", `The CSV also has the other ${formatCount(unlisted)}.`),
    ],
    [level, unlisted],
  );
}

// For each outcome: the title of a row with no reason, and the prefix of a reason.
const MISS_TEXTS = {
  miss: ["Nothing stored yet", "Not stored"],
  partial: ["Only some inputs were stored", "New inputs not stored"],
  bypass: ["Bypassed the cache", "Bypassed"],
  refused: ["Refused", "Refused"],
};

function drawMisses({ total, misses }) {
  if (!total.requests) return drawPanel("misses", null, createNoTrafficState);
  const rows = misses.map((row) => ({ ...row, share: row.requests / total.requests }));
  if (!rows.length) {
    return drawPanel("misses", [], () =>
      createEmptyState("Nothing missed", "Every request reused a response."),
    );
  }
  drawList("misses", rows, 5, (visible) => createElement("ul.rows", visible.map(createMissRow)));
}

function createMissRow({ outcome, reason, description, requests, share }) {
  const [defaultTitle, prefix] = MISS_TEXTS[outcome];
  const title = description ? `${prefix}: ${description}` : defaultTitle;
  return createElement(
    "li",
    createElement(
      "div.line",
      createElement("span.name", createViewLink({ outcome, reason: reason ?? NO_NAME }, title)),
      createElement("span.amount", formatCount(requests)),
      createElement("span.share.note", formatPercent(share)),
    ),
    createMeter(["", share]),
  );
}
