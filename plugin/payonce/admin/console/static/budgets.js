// The budgets nearest their limit, and the dialog that changes one.

const BUDGET = "/api/config/budget";
const THIS_PERIOD = { hour: "this hour", day: "today", week: "this week", month: "this month" };
const ON_LIMIT_NOTES = { clamp: "lowers output limits", alert: "only alerts" };
const WARNING_THRESHOLD = 0.8;

let latestBudgets = null;
// The refusals in each budget's current period, from the ledger.
let refusalCounts = [];

function setRefusals({ figures }) {
  refusalCounts = figures ?? [];
  if (latestBudgets) drawBudgets(latestBudgets);
}

function findRefusals({ per, digest, period, model, rule }) {
  if (rule.on_limit === "alert") return undefined;
  return refusalCounts.find(
    (each) =>
      each.per === per && each.scope === digest && each.period === period && each.model === model,
  );
}

function drawBudgets({ budgets, rules }) {
  latestBudgets = { budgets, rules };
  // A rule for each team has no row of its own until some team spends under it.
  const inUse = new Set(budgets.map((budget) => JSON.stringify(budget.rule)));
  const idle = rules.filter((rule) => !inUse.has(JSON.stringify(rule)) && !rule.name);
  const rows = [
    ...budgets.map((budget) => ({ ...budget, refusals: findRefusals(budget) })),
    ...idle.map((rule) => ({ ...rule, rule, isIdle: true })),
  ];
  rows.sort((a, b) => Boolean(b.refusals) - Boolean(a.refusals));
  if (!rows.length) {
    return drawPanel("budgets", null, () =>
      createEmptyState("No budgets", "Nothing limits what is spent."),
    );
  }
  drawList("budgets", rows, 5, (visible) => createElement("ul.rows", visible.map(createBudgetRow)));
}

function formatBudgetName({ per, name }) {
  if (per === "total") return "Everyone together";
  return name ?? `Each ${LEVELS[per].toLowerCase()}`;
}

function createBudgetRow(budget) {
  const { per, name, model, period, limit, spent, pending, used, isIdle, refusals } = budget;
  const edit = createElement(
    "button.link.writes",
    {
      "aria-label": `Edit the budget of ${formatBudgetName(budget)}`,
      "data-key": JSON.stringify([per, budget.digest, model, period, budget.rule.on_limit]),
      onclick: () => editBudget(budget),
    },
    "Edit",
  );
  const isFromHost = budget.rule?.source === "host";
  const kind = [
    name && (LEVELS[per] ?? per).toLowerCase(),
    model,
    ON_LIMIT_NOTES[budget.rule.on_limit],
    isFromHost && "set in LiteLLM",
  ]
    .filter(Boolean)
    .join(" · ");
  const title = createElement(
    "h3.name",
    createElement("bdi", formatBudgetName(budget)),
    " ",
    createElement("span.note", kind),
  );
  // The total comes from the settings, which only a restart changes.
  const heading = createElement(
    "div.line",
    title,
    createBudgetBadge(budget),
    per !== "total" && !isFromHost && edit,
  );
  if (isIdle) return createElement("li", heading, createElement("p.note", formatLimit(budget)));
  const alsoPending = Number(pending) ? ` and ${formatDollars(pending)} pending` : "";
  return createElement(
    "li",
    heading,
    createMeter(
      [used >= 1 ? "full" : "spent", used >= 1 ? 1 : spent / limit],
      ["pending", used >= 1 ? 0 : pending / limit],
    ),
    createElement(
      "p.note",
      `${formatDollars(spent)}${alsoPending} of ${formatDollars(limit)} ${THIS_PERIOD[period] ?? "in all"}`,
    ),
    refusals && createRefusalNote(budget),
  );
}

function formatLimit({ limit, period }) {
  if (!THIS_PERIOD[period]) return `${formatDollars(limit)} in all`;
  return `${formatDollars(limit)} ${period === "hour" ? "an" : "a"} ${period}`;
}

function createRefusalNote({ per, digest, name, refusals: { count, first_time, last_time } }) {
  const filters = {
    ...buildNulls([...RANGE_KEYS, ...FILTER_KEYS]),
    from: formatDate(first_time),
    to: formatDate(last_time),
    outcome: "refused",
  };
  if (per in LEVELS) filters[per] = digest;
  filterLabels.set(`${per}:${digest}`, name);
  return createElement(
    "p.note",
    createViewLink(filters, `Refused ${formatPlural(count, "attempt")}`),
    `, the last on ${formatTime(last_time, { ...DAY, ...HOUR })}`,
  );
}

function createBudgetBadge({ used, unknownName, isIdle, refusals }) {
  if (isIdle) return null;
  if (unknownName) return createElement("span.badge.warning", "Name never seen");
  if (used >= 1) return createElement("span.badge.alarm", "Spent");
  if (refusals) return createElement("span.badge.alarm", `${formatPercent(used)}, with refusals`);
  return createElement(
    used >= WARNING_THRESHOLD ? "span.badge.warning" : "span.badge",
    formatPercent(used),
  );
}

// Returns what the operator should know before `rule` is added, or "".
async function checkNewRule(rule) {
  const { unknownName, suggestion, existing } = await callApi("POST", `${CONSOLE}/rule`, rule);
  const level = LEVELS[rule.per].toLowerCase();
  if (existing) {
    const subject = rule.name ? `This ${level}` : `Each ${level}`;
    return `${subject} already has a budget of ${formatLimit(existing)}. Saving replaces it.`;
  }
  if (!unknownName) return "";
  const hint = suggestion ? ` Did you mean “${suggestion}”?` : "";
  return `No request has come from that ${level}, so this budget would limit nothing yet.${hint}`;
}

// With no `budget`, it adds one.
function editBudget(budget) {
  const dialog = getById("budget-dialog");
  const form = dialog.querySelector("form");
  const { per, name, model, period, limit, on_limit } = form.elements;
  const warning = getById("budget-warning");
  form.reset();
  getById("budget-title").textContent = budget ? "Change a budget" : "Add a budget";
  for (const field of [per, name, model, period]) {
    // These fields select the budget. Changing one would add a second budget.
    field.disabled = Boolean(budget);
    if (budget) field.value = budget[field.name] ?? "";
  }
  limit.value = budget?.limit ?? "";
  on_limit.value = budget?.rule.on_limit ?? "reject";

  function showWarning(text) {
    warning.textContent = text;
    warning.hidden = !text;
    getById("save-budget").textContent = text ? "Save anyway" : "Save";
  }
  form.oninput = () => {
    showWarning("");
    period.parentElement.hidden = per.value === "session";
  };
  form.oninput();

  function getSelector() {
    const selector = getNonBlankValues([per, name, model, period]);
    if (period.parentElement.hidden) delete selector.period;
    // Two keys can have the same display name, but not the same digest.
    if (budget?.digest) selector.name = budget.ruleDigest ?? budget.digest;
    return selector;
  }

  const remove = getById("remove-budget");
  remove.hidden = budget?.rule.source !== "api";
  if (!remove.hidden) {
    const isNamed = budget.rule.name !== null;
    remove.textContent = isNamed ? "Remove" : `Remove for each ${LEVELS[budget.per].toLowerCase()}`;
    remove.onclick = () =>
      submitDialog(dialog, async () => {
        await callApi("DELETE", BUDGET, { ...getSelector(), ...(!isNamed && { name: undefined }) });
        return "Removed the budget.";
      });
  }

  openDialog(dialog.id, async () => {
    const rule = { ...getSelector(), limit: limit.value.trim(), on_limit: on_limit.value };
    try {
      if (!budget && warning.hidden) {
        showWarning(await checkNewRule(rule));
        if (!warning.hidden) return null;
      }
      await callApi("PUT", BUDGET, rule);
    } catch (error) {
      if (!error.message.startsWith("limit")) throw error;
      throw new Error("Enter the limit as an amount in US dollars, such as 50 or 2.50.");
    }
    return "Saved the budget.";
  });
  if (budget) limit.select();
}

getById("add-budget").onclick = () => editBudget(null);
