// The requests of the view, one request's explanation, and the CSV exports.

const PAGE_SIZE = 10;

const getPageNumber = () => Math.max(Number.parseInt(readView().page) || 1, 1);

// Sorting a month of requests is expensive, so an unfiltered range lists them only on demand.
function isListingRequests() {
  const view = readView();
  return view.range === "today" || ["page", ...FILTER_KEYS].some((key) => view[key]);
}

function formatCaller(request) {
  const names = [request.team, request.user ?? request.key ?? request.tenant];
  return [...new Set(names.filter(Boolean))].join(" · ");
}

function formatRequestCost({ cost_usd, pending_usd, pending_attempts, estimated_attempts }) {
  const cost = formatDollars(cost_usd) + (estimated_attempts ? " estimated" : "");
  if (!pending_attempts) return cost;
  const settled = Number(cost_usd) ? `${cost} + ` : "";
  return `${settled}${formatDollars(pending_usd)} pending`;
}

function createOutcomeBadge({ outcome, status }) {
  if (outcome === "refused") return createElement("span.badge.alarm", OUTCOMES.refused);
  if (status >= 400) return createElement("span.badge.warning", `Failed, ${status}`);
  return createElement("span.badge", lookUp(OUTCOMES, outcome) ?? "Unknown");
}

function drawRequests({ figures: data, error }) {
  if (!isListingRequests()) {
    return drawPanel("requests", "on demand", () =>
      createElement(
        "p.note",
        "Select a day, a name or a model to see its requests, or ",
        createViewLink({ page: 1 }, "list the whole range"),
        ".",
      ),
    );
  }
  if (error) return drawFailure("requests", error);
  if (!data) return drawLoading("requests", "Reading the ledger…");
  if (!data.request_count) return drawPanel("requests", null, createNoTrafficState);
  const createTimeLink = ({ request_id, time }) =>
    createViewLink({ request: request_id }, formatTime(time, { ...DAY, ...SECOND }));
  const columns = [
    ["Time", "nowrap", createTimeLink],
    ["Who", "name", formatCaller],
    ["Model", "name", (request) => request.model],
    ["Outcome", "", createOutcomeBadge],
    ["Cost", "amount", formatRequestCost],
  ];
  const page = getPageNumber();
  const first = (page - 1) * PAGE_SIZE + 1;
  const last = first + data.rows.length - 1;
  const range = data.rows.length ? `${formatCount(first)} to ${formatCount(last)}` : "None";
  drawPanel("requests", [data, page], () => [
    createTable(columns, data.rows, "stacked"),
    createElement(
      "div.line.more",
      createElement(
        "p.note",
        `${range} of ${formatCount(data.request_count)}, most expensive first`,
      ),
      page > 1 && createViewLink({ page: data.rows.length ? page - 1 : 1 }, "Previous"),
      last < data.request_count && createViewLink({ page: page + 1 }, "Next"),
    ),
  ]);
}

function drawExplanation({ figures: data, error }) {
  if (error) return drawFailure("explanation", error);
  if (!data) return drawLoading("explanation", "Reading the ledger…");
  const { request, summary, attempts, latency_ms, source_request_id, saved_usd } = data;
  drawPanel("explanation", data, () => [
    createElement("p.name", summary),
    createProperties([
      ["Id", createElement("code", request.request_id)],
      ["Time", formatTime(request.time, { ...DAY, year: "numeric", ...SECOND })],
      ...Object.entries(LEVELS).map(([level, title]) => [title, request[level]]),
      ["Tags", request.tags?.join(", ")],
      ["Status", request.status && String(request.status)],
      ["Latency", latency_ms !== null && `${formatCount(Math.round(latency_ms))} ms`],
      ["Cost", formatRequestCost(request)],
      ["Saved", saved_usd && formatDollars(saved_usd)],
      [
        "Paid for by",
        source_request_id && createViewLink({ request: source_request_id }, "An earlier request"),
      ],
    ]),
    createElement("ul.rows", attempts.map(createAttemptRow)),
  ]);
}

function createAttemptRow(attempt, index) {
  const tokens = [
    [attempt.input_tokens, "input"],
    [attempt.output_tokens, "output"],
    [attempt.cache_read_tokens || null, "cache read"],
    [attempt.cache_write_tokens || null, "cache write"],
  ].filter(([count]) => count !== null);
  const details = [
    attempt.provider,
    attempt.is_fallback && "fallback",
    attempt.error_class && !attempt.refusal && formatCause(attempt.error_class),
    ...tokens.map(([count, kind]) => formatPlural(count, `${kind} token`)),
    attempt.prefix_change && `the prompt changed at ${attempt.prefix_change}`,
  ];
  return createElement(
    "li",
    createElement(
      "div.line",
      createElement("h3.name", `Attempt ${index + 1}: `, createElement("bdi", attempt.model)),
      createElement("span.amount", attempt.cost_text),
    ),
    createElement("p.note.name", details.filter(Boolean).join(" · ")),
    attempt.refusal && createElement("p.name", attempt.refusal),
  );
}

// `by` is a grouping. Without one, it exports the requests.
async function exportCsv(button, by) {
  if (button.ariaBusy) return;
  button.ariaBusy = "true";
  try {
    const query = buildSelectionQuery(by ? { by } : {});
    const { csv, omittedCount } = await callApi("GET", `${CONSOLE}/csv?${query}`, null, Infinity);
    const href = URL.createObjectURL(new Blob([csv], { type: "text/csv" }));
    createElement("a", { href, download: `payonce-${by ?? "requests"}.csv` }).click();
    URL.revokeObjectURL(href);
    if (omittedCount) {
      const omitted = formatPlural(omittedCount, "request");
      showToast(`The file omits the cheapest ${omitted}. payonce requests --csv exports all.`);
    }
  } catch (error) {
    showToast(error.message);
  } finally {
    button.ariaBusy = null;
  }
}

getById("export-requests").onclick = ({ target }) => exportCsv(target);
getById("close-explanation").onclick = () => getById("explanation-dialog").close();
getById("explanation-dialog").onclose = ({ target }) => {
  if (token && readView().request && !target.open) changeView({});
};
