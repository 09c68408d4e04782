// What `payonce advise` would change, with the lines to paste.

function drawAdvice({ figures: data, error }) {
  drawPanel(
    "advice-lines",
    data ?? null,
    () =>
      data && [
        createSnippet("In the environment", data.variables.join("\n")),
        createSnippet(
          "In the policy file, replace each section of the same name with this",
          data.policy,
        ),
        data.notes.map((note) => createElement("p.note.name.remark", note)),
      ],
  );
  if (error) return drawFailure("advice", error);
  if (!data) return drawLoading("advice", "Replaying the ledger…");

  const {
    items: [combined, ...changes],
    since,
  } = data;
  const replayed = since
    ? `the requests since ${formatTime(since, { ...DAY, ...HOUR })}`
    : "this range";
  if (!changes.length) {
    return drawPanel("advice", replayed, () =>
      createEmptyState("Nothing to suggest", `No change would have saved more on ${replayed}.`),
    );
  }
  const saving =
    combined.saving_usd === null
      ? formatPlural(combined.hits, "call")
      : formatDollars(combined.saving_usd);
  // A change to a prompt is not in the total.
  const summary =
    (combined.hits > 0 || Number(combined.saving_usd) > 0) &&
    `On ${replayed}, the advice as a whole would have saved ${saving} more.`;
  drawList(
    "advice",
    changes,
    4,
    (visible) => [
      summary && createElement("p.note.intro", summary),
      createElement("ul.rows", visible.map(createAdviceRow)),
    ],
    summary,
  );
}

function createAdviceRow({ change, hits, saving_usd, risk }) {
  return createElement(
    "li",
    createElement(
      "div.line",
      createElement("h3.name", change),
      hits > 0 && createElement("span.note.amount.optional", formatPlural(hits, "more hit")),
      createElement("strong.good.amount", formatDollars(saving_usd)),
    ),
    risk && createElement("p.note", risk),
  );
}

function createSnippet(title, lines) {
  if (!lines) return null;
  const text = createElement("pre", { tabindex: 0 }, lines);
  const copy = createElement(
    "button",
    { "data-key": title, onclick: () => copyText(text) },
    "Copy",
  );
  return createElement(
    "div.snippet",
    createElement("div.line", createElement("span.note", title), copy),
    text,
  );
}

async function copyText(node) {
  try {
    await navigator.clipboard.writeText(node.textContent);
    showToast("Copied.");
  } catch {
    // Browsers deny clipboard access to a page that is served over plain HTTP.
    getSelection().selectAllChildren(node);
    showToast("Selected. Press Ctrl+C or ⌘C to copy it.");
  }
}
