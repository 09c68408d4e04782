// The cache's state, and the dialogs that configure and purge it.

const CACHE = "/api/config/cache/response";

function drawCache(status) {
  const { enabled, size, maxSize, ttlSeconds, skipStreaming, onlyDeterministic } = status;
  getById("configure").onclick = () => configureCache(status);
  const properties = [
    [
      "State",
      createElement(enabled ? "strong.good" : "span.badge.warning", enabled ? "On" : "Off"),
    ],
    [
      "Responses stored",
      `${size === null ? "unknown" : formatCount(size)} of ${formatCount(maxSize)}`,
    ],
    ["Kept for", formatDuration(ttlSeconds)],
    ["Streams", skipStreaming ? "Not reused" : "Reused"],
    ["Temperature", onlyDeterministic ? "0 only" : "Any"],
  ];
  drawPanel("cache", status, () => createProperties(properties));
}

function configureCache(status) {
  const { enabled, streams, anyTemperature, ttl, unit } =
    getById("cache-dialog").querySelector("form").elements;
  enabled.checked = status.enabled;
  streams.checked = !status.skipStreaming;
  anyTemperature.checked = !status.onlyDeterministic;
  unit.value = [86400, 3600, 60].find((seconds) => status.ttlSeconds % seconds === 0) ?? 1;
  ttl.value = status.ttlSeconds / unit.value;
  openDialog("cache-dialog", async () => {
    const ttlSeconds = Math.round(ttl.valueAsNumber * unit.value);
    if (!(ttlSeconds >= 1 && ttlSeconds <= session.maxTtlSeconds)) {
      throw new Error(
        `A response can be kept for 1 second to ${formatDuration(session.maxTtlSeconds)}.`,
      );
    }
    const requested = {
      enabled: enabled.checked,
      skipStreaming: !streams.checked,
      onlyDeterministic: !anyTemperature.checked,
      ttlSeconds,
    };
    // Sending the rest too would undo what someone else has changed meanwhile.
    const changes = Object.entries(requested).filter(([name, value]) => value !== status[name]);
    if (!changes.length) return "Nothing changed.";
    await callApi("PUT", `${CACHE}/config`, Object.fromEntries(changes));
    return "Changed the cache's config.";
  });
}

function purgeCache() {
  const form = getById("purge-dialog").querySelector("form");
  const getFilters = () => getNonBlankValues([...form.querySelectorAll("[name]")]);
  const confirm = getById("confirm-purge");
  // The filters that `confirm` shows the count for, or null while a count is outstanding.
  let countedFilters = null;
  let timer;

  async function countEntries() {
    const filters = getFilters();
    const [{ value, reason }] = await Promise.allSettled([
      callApi("POST", `${CONSOLE}/purge-preview`, filters),
    ]);
    if (JSON.stringify(filters) !== JSON.stringify(getFilters())) return;
    form.querySelector(".error-message").textContent = reason?.message ?? "";
    if (reason) return;
    const entries = formatPlural(value.count, "entry", "entries");
    countedFilters = filters;
    getById("purge-effect").textContent = Object.keys(filters).length
      ? `These filters match ${entries} now.`
      : `With no filter, the whole cache is purged: ${entries} now.`;
    confirm.textContent = `Purge ${entries}`;
    confirm.disabled = false;
  }

  form.reset();
  form.oninput = () => {
    countedFilters = null;
    getById("purge-effect").textContent = "Counting…";
    confirm.textContent = "Purge";
    confirm.disabled = true;
    clearTimeout(timer);
    timer = setTimeout(countEntries, 250);
  };
  form.oninput();
  openDialog("purge-dialog", async () => {
    if (countedFilters === null) return null;
    const { deleted } = await callApi("POST", `${CONSOLE}/purge`, countedFilters, Infinity);
    return `Purged ${formatPlural(deleted, "entry", "entries")}.`;
  });
}

getById("purge").onclick = purgeCache;
