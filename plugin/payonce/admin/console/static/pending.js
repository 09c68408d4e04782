// Calls whose cost is unknown, and releasing them.

function drawPending({ attempts, causes }) {
  const totalCount = causes.reduce((sum, { count }) => sum + count, 0);
  getById("release-all").hidden = causes.length < 2;
  if (!totalCount) {
    return drawPanel("pending", null, () =>
      createEmptyState(
        "Nothing is pending",
        "A call that times out or is cut off would wait here.",
      ),
    );
  }
  const formatStartTime = ({ time }) => formatTime(time, { ...DAY, ...HOUR });
  const createStartTime = (attempt) =>
    attempt.requestId
      ? createViewLink({ request: attempt.requestId }, formatStartTime(attempt))
      : formatStartTime(attempt);
  const columns = [
    ["Began", "nowrap", createStartTime],
    ["Who", "name", (attempt) => attempt.who ?? createElement("span.soft", "unknown")],
    ["Model", "name", (attempt) => attempt.model],
    ["Cause", "name", (attempt) => formatCause(attempt.cause)],
    ["Estimate", "amount", (attempt) => formatDollars(attempt.exposure)],
    [
      "",
      "amount.writes",
      (attempt) =>
        createReleaseButton("Release", `Release the attempt of ${formatStartTime(attempt)}`, {
          attemptId: attempt.id,
        }),
    ],
  ];
  const description = "These count against budgets until a bill settles them or you release them.";
  drawList(
    "pending",
    attempts,
    4,
    (visible) => [
      createElement("p.note.intro", description),
      createElement("ul.causes", causes.map(createCauseRow)),
      createTable(columns, visible, "stacked"),
      totalCount > attempts.length &&
        visible.length === attempts.length &&
        createElement(
          "p.note.more",
          `The latest ${attempts.length} of ${formatCount(totalCount)}. payonce reconcile lists all.`,
        ),
    ],
    causes,
  );
}

function createCauseRow({ cause, count, exposure }) {
  return createElement(
    "li",
    createElement(
      "div.line",
      createElement("h3.name", formatCause(cause)),
      createReleaseButton("Release", `Release all with the cause: ${formatCause(cause)}`, {
        cause,
      }),
    ),
    createElement("p.note", `${formatPlural(count, "attempt")} · ${formatDollars(exposure)}`),
  );
}

function createReleaseButton(text, label, filter) {
  const attributes = {
    "aria-label": label,
    "data-key": JSON.stringify(filter),
    onclick: () => confirmRelease(filter),
  };
  return createElement("button.link.writes", attributes, text);
}

// The preview names the attempts, so one that becomes pending while the dialog is open stays.
async function confirmRelease(filter) {
  let preview;
  try {
    preview = await callApi("GET", `${CONSOLE}/release?${new URLSearchParams(filter)}`);
  } catch (error) {
    return showToast(error.message);
  }
  const { attemptIds, exposure, runningJobs, omittedCount } = preview;
  const sentences = [
    filter.cause && `Cause: ${formatCause(filter.cause)}.`,
    runningJobs && `${formatPlural(runningJobs, "running job")} will stay pending.`,
    omittedCount && `${formatCount(omittedCount)} more will stay pending until a further release.`,
  ].filter(Boolean);
  if (!attemptIds.length) return showToast(["Nothing to release.", ...sentences].join(" "));
  const refund = exposure === null ? "" : `, and budgets get back ${formatDollars(exposure)}`;
  getById("release-title").textContent = `Release ${formatPlural(attemptIds.length, "attempt")}?`;
  getById("release-effect").textContent = [
    ...sentences,
    `The ledger will show no cost${refund}.`,
  ].join(" ");
  openDialog("release-dialog", async () => {
    // As with the command, only a release of one named attempt closes a running job.
    const body = { attemptIds, includeRunningJobs: "attemptId" in filter };
    const { released } = await callApi("POST", `${CONSOLE}/release`, body, Infinity);
    return `Released ${formatPlural(released, "attempt")}.`;
  });
}

getById("release-all").onclick = () => confirmRelease({});
