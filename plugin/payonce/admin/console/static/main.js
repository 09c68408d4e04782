// Signing in and out, and keeping each panel up to date.

const REFRESH_SECONDS = 5;
// The proxy counts as not responding once a heartbeat has waited this long.
const HEARTBEAT_TIMEOUT_SECONDS = 4;
const LIVE_AGE_SECONDS = 30;

function getPollInterval(value, durationSeconds) {
  if (value?.isRefreshing) return 1;
  if (!value || "ageSeconds" in value) return REFRESH_SECONDS;
  // The worker builds these lists in its own process. Keep that under 1% of its time.
  return Math.min(Math.max(REFRESH_SECONDS, durationSeconds * 120), 60);
}

// Polls one route, and passes each result to `show`. `getPath` returns null if the view does not
// need the route. `show` receives `{}` while there is no result, and `{error}` after a failure.
class RoutePoller {
  #generation = 0;
  #timer;
  #path;
  #hasResult = false;

  constructor(getPath, show) {
    this.getPath = getPath;
    this.show = show;
  }

  // Cancels the timer, and discards the response to any request in flight.
  stop() {
    clearTimeout(this.#timer);
    this.#generation += 1;
  }

  clear() {
    this.stop();
    this.#hasResult = false;
    this.show({});
  }

  followView() {
    if (this.getPath() === this.#path) return;
    this.clear();
    this.refresh();
  }

  showOffline() {
    if (!this.#hasResult) this.show({ error: "The proxy does not respond." });
  }

  // With `isForced`, the proxy reads the ledger again even if its result is recent.
  async refresh(isForced = false) {
    this.stop();
    const path = (this.#path = this.getPath());
    if (!token || !path || document.hidden) return;
    const generation = this.#generation;
    const started = performance.now();
    const [outcome] = await Promise.allSettled([
      callApi("GET", isForced ? `${path}&refresh=1` : path),
    ]);
    if (generation !== this.#generation) return;
    const { value, reason: error } = outcome;
    if (error?.status === 401) return signOut("The token is no longer accepted.");
    const seconds = getPollInterval(value, (performance.now() - started) / 1000);
    this.#timer = setTimeout(() => this.refresh(), seconds * 1000);
    if (error?.status === 0) return this.showOffline();
    this.#hasResult = Boolean(error) || value.ageSeconds !== null;
    this.show(value ?? { error: error.message });
  }
}

let isOffline = false;
let heartbeatTimer;
// The latest overview's `isRefreshing`, and the `Date.now()` at which its query started.
let ledgerState = {};

// The panels' own routes can be slow, so only the trivial session route decides `isOffline`.
async function sendHeartbeat() {
  clearTimeout(heartbeatTimer);
  if (!token || document.hidden) return;
  const [{ reason: error }] = await Promise.allSettled([
    callApi("GET", `${CONSOLE}/session`, null, HEARTBEAT_TIMEOUT_SECONDS),
  ]);
  const wasOffline = isOffline;
  isOffline = error?.status === 0;
  if (wasOffline && !isOffline) refreshAll();
  drawStatus();
  clearTimeout(heartbeatTimer);
  heartbeatTimer = setTimeout(sendHeartbeat, 2000);
}

function drawStatus() {
  const { readTime, isRefreshing, hasFailed } = ledgerState;
  const age = (Date.now() - readTime) / 1000;
  let status = "Live";
  if (isOffline) status = "Not connected";
  else if (hasFailed) status = "Ledger not read";
  else if (!readTime) status = "Reading the ledger…";
  else if (age >= LIVE_AGE_SECONDS) {
    status = `Ledger read ${formatDuration(age)} ago${isRefreshing ? "; reading again…" : ""}`;
  }
  getById("freshness").textContent = status;
  getById("freshness").classList.toggle("live", status === "Live");
  getById("offline").hidden = !isOffline;
  if (isOffline && token) for (const poller of POLLERS) poller.showOffline();
}

function showOverview(overview) {
  const { figures, error, ageSeconds, isRefreshing } = overview;
  const readTime = figures && Date.now() - ageSeconds * 1000;
  ledgerState = { readTime, isRefreshing, hasFailed: Boolean(error) };
  drawOverview(overview);
  drawFilters();
  if (!isOffline) drawStatus();
}

function createStorePoller(path, id, draw) {
  return new RoutePoller(
    () => path,
    (result) => {
      if (result.error) drawFailure(id, result.error);
      else if (Object.keys(result).length) draw(result);
      else drawLoading(id);
    },
  );
}

function createLedgerPoller(route, show, buildQuery) {
  return new RoutePoller(() => {
    const query = buildQuery(readView());
    return query ? `${CONSOLE}/${route}?${query}` : null;
  }, show);
}

const isAdviceApplicable = (view) => !Object.keys(FILTER_TITLES).some((key) => view[key]);
const LEDGER_POLLERS = [
  createLedgerPoller("overview", showOverview, () => buildSelectionQuery()),
  createLedgerPoller(
    "requests",
    drawRequests,
    () =>
      isListingRequests() &&
      buildSelectionQuery({ offset: (getPageNumber() - 1) * PAGE_SIZE, limit: PAGE_SIZE }),
  ),
  createLedgerPoller(
    "explanation",
    drawExplanation,
    ({ request }) => request && new URLSearchParams({ request }),
  ),
  createLedgerPoller(
    "advice",
    drawAdvice,
    (view) => isAdviceApplicable(view) && buildSelectionQuery(),
  ),
  createLedgerPoller("refusals", setRefusals, () => new URLSearchParams()),
];
const POLLERS = [
  ...LEDGER_POLLERS,
  createStorePoller("/api/config/budgets?top=100", "budgets", drawBudgets),
  createStorePoller(`${CONSOLE}/pending`, "pending", drawPending),
  createStorePoller(CACHE, "cache", drawCache),
];

function refreshAll(isForced = false) {
  for (const poller of POLLERS) poller.refresh(isForced && LEDGER_POLLERS.includes(poller));
}

function applyView() {
  if (!token) return;
  const view = readView();
  const hadFocus = document.activeElement;
  drawRange();
  drawFilters();
  updateViewLinks();
  document.body.classList.toggle(
    "filtered",
    FILTER_KEYS.some((key) => view[key]),
  );
  getById("timeline-card").hidden = Boolean(view.hour);
  getById("advice-card").hidden = !isAdviceApplicable(view);
  for (const poller of LEDGER_POLLERS) poller.followView();
  drawSpendTables();
  drawStatus();
  if (view.request) getById("explanation-dialog").showModal();
  else getById("explanation-dialog").close();
  // The link that was followed is gone with its panel. Keep the keyboard focus near it.
  if (!hadFocus.isConnected && !view.request) getById(view.page ? "requests" : "toolbar").focus();
}

function clearAllPanels() {
  latestBudgets = null;
  filterLabels.clear();
  getById("add-filter").reset();
  getById("add-filter").querySelector(".error-message").replaceChildren();
  for (const level of Object.keys(LEVELS)) suggestions.delete(level);
  drawSuggestions();
  for (const poller of POLLERS) poller.clear();
  getById("release-all").hidden = true;
}

const signInForm = getById("sign-in").querySelector("form");

async function signIn() {
  const wrongToken = new Error("That is not an admin token of this proxy.");
  token = getById("token").value.trim();
  try {
    // A header value can contain only Latin-1 characters.
    if (/[^ -\xff]/.test(token)) throw wrongToken;
    session = await callApi("GET", `${CONSOLE}/session`);
  } catch (error) {
    token = null;
    getById("token").select();
    throw error.status === 401 ? wrongToken : error;
  }
  clockOffset = session.time * 1000 - Date.now();
  isOffline = false;
  signInForm.reset();
  document.body.classList.toggle("read-only", !session.mayWrite);
  getById("role").textContent = session.mayWrite ? "Can make changes" : "Read only";
  getById("timezone").textContent = `Times in ${session.timezone}`;
  getById("local-ledger").hidden = !session.hasLocalLedger;
  getById("observing").hidden = session.mode !== "observe";
  getById("sign-in").hidden = true;
  getById("console").hidden = false;
  drawRange();
  getById("ranges").querySelector(":checked")?.focus();
  refreshAll();
  applyView();
  sendHeartbeat();
}

function signOut(reason) {
  token = null;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  clearAllPanels();
  getById("console").hidden = true;
  getById("sign-in").hidden = false;
  signInForm.querySelector(".error-message").textContent = reason;
  getById("token").focus();
}

signInForm.onsubmit = (event) => {
  event.preventDefault();
  runAction(signInForm, signIn);
};
getById("sign-out").onclick = () => signOut("");
getById("refresh").onclick = () => {
  refreshAll(true);
  sendHeartbeat();
};
window.addEventListener("hashchange", applyView);
document.addEventListener("changed", () => refreshAll());
// Polling stops while the tab is hidden, and resumes here.
document.addEventListener("visibilitychange", () => {
  refreshAll();
  sendHeartbeat();
});
clearAllPanels();
