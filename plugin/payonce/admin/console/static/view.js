// The view: a time range, filters, a page of requests and one open request. It is stored in the
// URL's fragment, so that a reload, the back button and a pasted link restore it.

const RANGE_KEYS = ["range", "from", "to"];
const PERIOD_KEYS = ["day", "hour"];
const FILTER_TITLES = { ...LEVELS, outcome: "Outcome", reason: "Reason" };
const FILTER_KEYS = [...PERIOD_KEYS, ...Object.keys(FILTER_TITLES)];
const NO_NAME = "(none)";

// Display names by `level:key`. The URL has only the key, which is a digest.
const filterLabels = new Map();
// The names that the filter form suggests, by level.
const suggestions = new Map();

const readView = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const buildNulls = (keys) => Object.fromEntries(keys.map((key) => [key, null]));

// The URL of the current view with `changes`, where null removes a key.
function buildViewUrl(changes) {
  const view = { ...readView(), request: null };
  if ([...RANGE_KEYS, ...FILTER_KEYS].some((key) => key in changes)) view.page = null;
  const entries = Object.entries({ ...view, ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(entries)}`;
}

function changeView(changes) {
  location.hash = buildViewUrl(changes);
}

// The query string that selects the view's records.
function buildSelectionQuery(extra = {}) {
  const view = readView();
  const keys = [...RANGE_KEYS, ...FILTER_KEYS].filter((key) => view[key]);
  return new URLSearchParams({
    ...Object.fromEntries(keys.map((key) => [key, view[key]])),
    ...extra,
  });
}

function createViewLink(changes, ...content) {
  const attributes = { href: buildViewUrl(changes), "data-key": JSON.stringify(changes) };
  return createElement("a", attributes, ...content);
}

// A panel can outlive the view that it was drawn in, so its links follow the current one.
function updateViewLinks() {
  for (const link of document.querySelectorAll("a[data-key]")) {
    link.href = buildViewUrl(JSON.parse(link.dataset.key));
  }
}

function formatFilterValue(key, value) {
  if (PERIOD_KEYS.includes(key)) return formatPeriod(value);
  if (key === "outcome") return lookUp(OUTCOMES, value) ?? value;
  if (value === NO_NAME) return "none";
  return filterLabels.get(`${key}:${value}`) ?? value;
}

function drawFilters() {
  const view = readView();
  const filters = FILTER_KEYS.filter((key) => view[key]).map((key) => [
    key,
    FILTER_TITLES[key] ?? capitalize(key),
    formatFilterValue(key, view[key]),
  ]);
  drawPanel("filters", filters, () => [
    filters.map(([key, title, label]) => {
      const chip = createViewLink(
        { [key]: null },
        createElement("span.soft", title),
        createElement("bdi.name", label),
        createElement("span", { "aria-hidden": "true" }, "×"),
      );
      chip.className = "chip";
      chip.ariaLabel = `Remove the filter ${title}: ${label}`;
      return chip;
    }),
    filters.length > 1 && createViewLink(buildNulls(FILTER_KEYS), "Clear all"),
  ]);
}

function drawRange() {
  const { range, from, to } = readView();
  const selected = from || to ? "custom" : (range ?? "30d");
  for (const input of getById("ranges").elements) input.checked = input.value === selected;
  getById("dates").hidden = selected !== "custom";
  getById("dates").elements.from.value = from ?? "";
  getById("dates").elements.to.value = to ?? "";
}

function changeRange(range) {
  changeView({ ...buildNulls([...RANGE_KEYS, ...PERIOD_KEYS]), ...range });
}

function drawSuggestions() {
  const level = getById("add-filter").elements.level.value;
  const names = suggestions.get(level) ?? [];
  drawPanel("suggestions", names, () => names.map((value) => createElement("option", { value })));
}

// Typed text may be an API key, so only the value that the proxy resolves it to enters the URL.
async function addFilter(form) {
  const [level, text] = [form.elements.level.value, form.elements.text.value.trim()];
  if (!text) return;
  const outcome =
    level === "outcome" && Object.keys(OUTCOMES).find((key) => OUTCOMES[key] === text);
  const value = outcome || (await callApi("POST", `${CONSOLE}/filter`, { level, text }, Infinity));
  form.elements.text.value = "";
  changeView({ [level]: value });
}

suggestions.set("outcome", Object.values(OUTCOMES));
getById("add-filter").elements.level.append(
  ...Object.entries({ ...LEVELS, outcome: "Outcome", request: "Request id" }).map(
    ([value, title]) => createElement("option", { value }, title),
  ),
);
getById("add-filter").onsubmit = (event) => {
  event.preventDefault();
  runAction(event.target, () => addFilter(event.target));
};
getById("add-filter").elements.text.onfocus = drawSuggestions;
getById("ranges").onchange = ({ target: { value } }) => {
  if (value !== "custom") return changeRange({ range: value });
  const now = Date.now() + clockOffset;
  changeRange({ from: formatDate(now - 29 * 86_400_000), to: formatDate(now) });
};
getById("dates").onsubmit = (event) => {
  event.preventDefault();
  changeRange(Object.fromEntries(new FormData(event.target)));
};
