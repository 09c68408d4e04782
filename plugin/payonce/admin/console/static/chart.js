// A stacked column chart of spend and saving. The pointer or the arrow keys select a column, and a
// click or Enter opens it.

const SERIES = [
  ["spent", "Spent", "cost_usd"],
  ["pending", "Pending", "pending_usd"],
  ["saved", "Saved", "saved_usd"],
];
const MAX_TICKS = 8;

let selectedIndex = null;

// Each bucket is a row of the timeline, with a `label`, a `title` and an `open` function.
function createChart(buckets) {
  const heights = buckets.map((bucket) =>
    SERIES.reduce((sum, [, , key]) => sum + Number(bucket[key]), 0),
  );
  const step = roundUpStep((Math.max(...heights) || 1) / 4);
  const steps = Math.max(1, Math.ceil(Math.max(...heights) / step));
  const columns = buckets.map((bucket, index) =>
    createColumn(bucket, step * steps, createTick(buckets, index)),
  );
  const readout = createElement("div.readout", { "aria-live": "polite" });

  function select(index) {
    selectedIndex = index === null ? null : Math.max(0, Math.min(index, buckets.length - 1));
    columns.forEach((node, i) => node.classList.toggle("selected", i === selectedIndex));
    readout.replaceChildren();
    if (selectedIndex === null) return;
    readout.append(...createReadout(buckets[selectedIndex]).filter(Boolean));
    // Position the readout beside the column, on the wider side.
    const isOnLeft = selectedIndex < buckets.length / 2;
    const columnCount = isOnLeft ? selectedIndex + 1 : buckets.length - selectedIndex;
    const offset = `min(${(columnCount / buckets.length) * 100}% + 6px, 100% - 176px)`;
    readout.style.left = isOnLeft ? offset : "";
    readout.style.right = isOnLeft ? "" : offset;
  }

  function onkeydown(event) {
    const last = buckets.length - 1;
    const from = selectedIndex ?? last;
    const moves = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: last, Escape: null };
    if (event.key === "Enter") buckets[from].open();
    else if (event.key in moves) {
      event.preventDefault();
      select(moves[event.key]);
    }
  }

  columns.forEach((node, index) => {
    node.onpointerenter = () => select(index);
    node.onclick = buckets[index].open;
  });
  select(selectedIndex);
  const attributes = {
    role: "group",
    tabindex: 0,
    "data-key": "chart",
    "aria-label":
      "Spend and saving over time. The arrow keys read out each column, and Enter opens it.",
    onkeydown,
    onfocus: () => select(selectedIndex ?? buckets.length - 1),
    // Chromium also blurs a chart that is being replaced by a newer one.
    onblur: () => setTimeout(() => select(readout.isConnected ? null : selectedIndex)),
    onmouseleave: () => select(null),
  };
  const lines = Array.from({ length: steps + 1 }, (_, index) => createGridline(index, steps, step));
  return createElement(
    "div.chart",
    attributes,
    lines,
    createElement("div.columns", columns),
    readout,
  );
}

function roundUpStep(minimum) {
  const power = 10 ** Math.floor(Math.log10(minimum));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= minimum);
}

function createGridline(index, steps, step) {
  const options = {
    style: "currency",
    currency: "USD",
    notation: "compact",
    maximumSignificantDigits: 3,
  };
  const line = createElement(
    "div.gridline",
    createElement("span", (index * step).toLocaleString("en-US", options)),
  );
  line.style.bottom = `${(index / steps) * 100}%`;
  return line;
}

// Ticks are counted back from the newest column, so that it always has a label.
function createTick(buckets, index) {
  const interval = Math.ceil(buckets.length / MAX_TICKS);
  const fromEnd = buckets.length - 1 - index;
  if (fromEnd % interval) return null;
  return createElement(
    fromEnd % (2 * interval) ? "span.tick.optional" : "span.tick",
    buckets[index].label,
  );
}

function createColumn(bucket, axisMax, label) {
  const segments = SERIES.filter(([, , key]) => Number(bucket[key])).map(([series, , key]) => {
    const segment = createElement(`i.${series}`);
    segment.style.height = `${(bucket[key] / axisMax) * 100}%`;
    return segment;
  });
  return createElement("div.bucket", segments, label);
}

function createReadout(bucket) {
  const amounts = SERIES.map(([series, title, key]) => [
    createElement(`dt.${series}`, title),
    createElement("dd", formatDollars(bucket[key])),
  ]);
  const requests = [
    createElement("dt", "Requests"),
    createElement("dd", formatCount(bucket.requests)),
  ];
  return [createElement("h3", bucket.title), createElement("dl", amounts, requests), createEstimateNote(bucket)];
}
