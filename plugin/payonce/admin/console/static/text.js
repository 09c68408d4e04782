// Formatters, and the page's terms for the ledger's codes.

// The response of the session route, and the proxy's clock minus the browser's, in milliseconds.
let session = { timezone: "UTC" };
let clockOffset = 0;

const lookUp = (table, key) => (Object.hasOwn(table, key) ? table[key] : undefined);
const capitalize = (text) => text.replace(/^./, (first) => first.toUpperCase());
const formatCount = (number) => number.toLocaleString("en-US");
const formatPlural = (number, one, many = `${one}s`) =>
  `${formatCount(number)} ${number === 1 ? one : many}`;

// Rounds like `format_dollars` in the reports: the decimal string, half to even, with three
// significant digits below $1. `amount` is null if it was not reported.
function formatDollars(amount) {
  if (amount === null) return "unknown";
  const leadingZeros = /^-?0\.(0*)/.exec(amount)?.[1];
  return new Intl.NumberFormat("en-US", {
    style: "currency",
    currency: "USD",
    roundingMode: "halfEven",
    maximumFractionDigits: leadingZeros === undefined ? 2 : leadingZeros.length + 3,
  }).format(amount);
}

// Rounds like `format_percent` in the reports.
function formatRate(rate) {
  const options = { minimumFractionDigits: 1, maximumFractionDigits: 1, roundingMode: "halfEven" };
  return `${new Intl.NumberFormat("en-US", options).format((rate * 100).toFixed(30))}%`;
}

function formatPercent(share) {
  if (share > 0 && share < 0.01) return "<1%";
  if (share > 0.99 && share < 1) return "99%";
  return `${Math.round(share * 100)}%`;
}

function formatDuration(seconds) {
  for (const [unit, size] of [
    ["day", 86400],
    ["hour", 3600],
    ["minute", 60],
  ]) {
    if (seconds >= size) return formatPlural(Math.round((seconds / size) * 10) / 10, unit);
  }
  return formatPlural(Math.round(seconds), "second");
}

const DAY = { day: "numeric", month: "short" };
const HOUR = { hour: "2-digit", minute: "2-digit" };
const SECOND = { ...HOUR, second: "2-digit" };

function formatTime(time, parts, locale = "en-GB") {
  return new Date(time).toLocaleString(locale, { timeZone: session.timezone, ...parts });
}

// The Swedish format is ISO 8601: 2027-01-04.
const formatDate = (time) => formatTime(time, { dateStyle: "short" }, "sv-SE");

// `label` is a local day (2027-01-04) or hour (2027-01-04T09, with an offset outside UTC).
function formatPeriod(label, parts = { ...DAY, year: "numeric" }) {
  const [day, hour] = label.split("T");
  const date = formatTime(day, { ...parts, timeZone: "UTC" });
  return hour ? `${date}, ${formatHour(label)}` : date;
}

const formatHour = (label) => `${label.slice(11, 13)}:00`;

const LEVELS = {
  team: "Team",
  tenant: "Tenant",
  key: "Key",
  user: "User",
  org: "Organisation",
  end_user: "End user",
  tag: "Tag",
  session: "Session",
  model: "Model",
  provider: "Provider",
};

const OUTCOMES = {
  hit: "Hit",
  joined: "Joined",
  partial: "Partial hit",
  miss: "Miss",
  bypass: "Bypass",
  refused: "Refused",
};

const CAUSES = {
  timeout: "The call timed out",
  disconnected: "The client disconnected",
  cut: "The response was cut off",
  provider_error: "The provider reported an error",
  unreadable_answer: "The response could not be read",
  no_usage: "No usage was reported",
  not_sent: "The provider was not reached",
  worker_died: "The worker stopped",
  unknown: "Not recorded",
};
const STATUS_TEXTS = {
  408: "request timeout",
  429: "rate limit",
  500: "server error",
  502: "bad gateway",
  503: "unavailable",
  504: "gateway timeout",
  524: "proxy timeout",
  529: "overloaded",
};

// `cause` is a code of the ledger, or the class name of any exception that a host raised.
function formatCause(cause) {
  const status = /^http_(\d+)$/.exec(cause)?.[1];
  if (status) return [`HTTP ${status}`, STATUS_TEXTS[status]].filter(Boolean).join(", ");
  const words = cause.replace(/([a-z\d])([A-Z])|([A-Z])([A-Z][a-z])/g, "$1$3 $2$4");
  return lookUp(CAUSES, cause) ?? `The call failed: ${words.replaceAll("_", " ").toLowerCase()}`;
}
