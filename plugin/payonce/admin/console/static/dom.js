// DOM helpers. Text is only inserted as text nodes, so a name cannot inject markup.

const getById = (id) => document.getElementById(id);

// createElement("td.amount.soft", {title: "…"}, "text", child). The attributes may be left out.
function createElement(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  if (parts[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(parts.shift())) {
      if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
      else node.setAttribute(name, value);
    }
  }
  node.append(...parts.flat(Infinity).filter((part) => part || part === 0));
  return node;
}

const drawnSignatures = new Map();

// Redraws panel `id` only if `data` changed, and restores the keyboard focus.
function drawPanel(id, data, build) {
  const signature = JSON.stringify(data);
  if (drawnSignatures.get(id) === signature) return;
  drawnSignatures.set(id, signature);
  const panel = getById(id);
  const focusKey = panel.contains(document.activeElement) && document.activeElement.dataset.key;
  panel.replaceChildren(...[build()].flat(Infinity).filter(Boolean));
  for (const control of panel.querySelectorAll("[data-key]")) {
    if (control.dataset.key === focusKey) control.focus({ preventScroll: true });
  }
}

function createEmptyState(title, detail) {
  return createElement("div.state", createElement("strong", title), detail);
}

function drawLoading(id, text = "Loading…") {
  drawPanel(id, { waiting: text }, () => createElement("div.state", text));
}

function drawFailure(id, message) {
  drawPanel(id, { failed: message }, () =>
    createElement("div.state.failed", createElement("strong", "This could not be read"), message),
  );
}

const expanded = new Set();

// Draws the first `limit` items, and a button for the rest. `extra` is other data that `build`
// uses.
function drawList(id, items, limit, build, extra = null) {
  const isExpanded = expanded.has(id);
  function toggleExpanded() {
    if (!expanded.delete(id)) expanded.add(id);
    drawList(id, items, limit, build, extra);
  }
  const label = isExpanded ? "Show fewer" : `Show ${formatCount(items.length - limit)} more`;
  drawPanel(id, [items, isExpanded, extra], () => [
    build(isExpanded ? items : items.slice(0, limit)),
    items.length > limit &&
      createElement("button.link.more", { "data-key": "more", onclick: toggleExpanded }, label),
  ]);
}

// Each column is [title, CSS classes, function from a row to the cell's content].
function createTable(columns, rows, tableClass = "") {
  const head = columns.map(([title, classes]) =>
    createElement(`th.${classes}`, { scope: "col" }, title),
  );
  const body = rows.map((row) =>
    createElement(
      "tr",
      columns.map(([, classes, cell]) => createElement(`td.${classes}`, cell(row))),
    ),
  );
  return createElement(
    `table.${tableClass}`,
    createElement("thead", createElement("tr", head)),
    createElement("tbody", body),
  );
}

// Each property is [title, content]. One without content is left out.
function createProperties(properties) {
  return createElement(
    "dl",
    properties
      .filter(([, content]) => content)
      .map(([title, content]) => [createElement("dt", title), createElement("dd.name", content)]),
  );
}

// Each part is [series, share from 0 to 1]. It is aria-hidden: the numbers are shown beside it.
function createMeter(...parts) {
  const segments = parts.map(([series, share]) => {
    const segment = createElement(`i.${series}`);
    segment.style.width = `${Math.min(share || 0, 1) * 100}%`;
    return segment;
  });
  return createElement("div.meter", { "aria-hidden": "true" }, segments);
}

let toastTimer;

function showToast(message) {
  getById("toast").textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => getById("toast").replaceChildren(), 6000);
}

// Runs `action`, and shows any error in `form`.
async function runAction(form, action) {
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  const errorNode = form.querySelector(".error-message");
  errorNode.replaceChildren();
  try {
    await action();
  } catch (error) {
    errorNode.textContent = error.message;
  } finally {
    form.ariaBusy = null;
  }
}

// `change` makes the change and returns the confirmation, or returns null to keep the dialog open.
function submitDialog(dialog, change) {
  return runAction(dialog.querySelector("form"), async () => {
    const confirmation = await change();
    if (confirmation === null) return;
    dialog.close();
    showToast(confirmation);
    document.dispatchEvent(new Event("changed"));
  });
}

function openDialog(id, change) {
  const dialog = getById(id);
  const form = dialog.querySelector("form");
  form.querySelector(".error-message").replaceChildren();
  form.querySelector(".cancel").onclick = () => dialog.close();
  form.onsubmit = (event) => {
    event.preventDefault();
    submitDialog(dialog, change);
  };
  dialog.showModal();
}

// The values of those form fields that are not blank, by name.
function getNonBlankValues(fields) {
  const pairs = fields.map((field) => [field.name, field.value.trim()]);
  return Object.fromEntries(pairs.filter(([, value]) => value));
}
