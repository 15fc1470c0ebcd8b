// The scripts are joined into one module, this one first. The trace's text enters the page only
// as text nodes; the Content-Security-Policy refuses any string that would be parsed as markup.

const byId = (id) => document.getElementById(id);
const { began, cost, tokens, spans, steps, requests, notes } = JSON.parse(byId("trace").textContent);
const runLength = steps.at(-1).time;

const STATUS_SIGNS = {
  completed: "✓",
  failed: "✕",
  cancelled: "■",
  denied: "⊘",
  rejected: "↺",
  paused: "‖",
  held: "»",
  invalid: "?",
  unfinished: "…",
};

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const endOf = (span) => span.end ?? runLength;
const count = (number) => number.toLocaleString("en");
const badge = (status) => element("span", `badge ${status}`, `${STATUS_SIGNS[status]} ${status}`);

const fact = (name, value) =>
  element("div", "", element("dt", "", name), element("dd", "", element("bdi", "", value)));

function duration(seconds) {
  const rounded = (value) => Number(value.toPrecision(3));
  if (seconds === 0) return "0 ms";
  if (seconds < 0.001) return `${rounded(seconds * 1e6)} µs`;
  if (seconds < 1) return `${rounded(seconds * 1e3)} ms`;
  if (seconds < 60) return `${rounded(seconds)} s`;
  const whole = Math.round(seconds);
  const hours = whole >= 3600 ? `${Math.floor(whole / 3600)} h ` : "";
  return `${hours}${Math.floor(whole / 60) % 60} min ${whole % 60} s`;
}

const dateOf = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "long" });

// A time since the run began, precise enough to find on the axis however late it is.
const offset = (seconds) =>
  seconds >= 0 && seconds < 1 ? duration(seconds) : `${Number(seconds.toFixed(3))} s`;

// The time that a call waited, as for a thread, is no part of how long it ran.
function lengthOf(span) {
  if (span.end === span.start) return "";
  const from = span.kind === "tool" ? (span.first_output ?? span.start) : span.start;
  return (span.end === null ? "≥ " : "") + duration(endOf(span) - from);
}

// Each row learns the last row below it, and the outermost run and turn that it is in.
const above = [];
for (const span of spans) {
  above.length = span.depth;
  above.push(span);
  for (const each of above) each.last = span.index;
  span.run = above[0];
  span.turn = above.find((each) => each.kind === "turn") ?? span;
}
