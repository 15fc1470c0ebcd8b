// The cursor: one event and one row, which every part of the page follows.

const cursor = { step: 0, span: 0 };
const scrubber = byId("scrubber");
const turns = spans.filter((span) => span.kind === "turn");
const problems = spans.filter((span) => span.status !== "completed");
let linking;

function goTo(step, span) {
  cursor.step = Math.min(steps.length - 1, Math.max(0, step));
  cursor.span = span ?? steps[cursor.step].span;
  scrubber.value = cursor.step;
  scrubber.style.setProperty("--done", `${(100 * cursor.step) / Math.max(1, steps.length - 1)}%`);
  byId("position").textContent = `${count(cursor.step + 1)} / ${count(steps.length)}`;
  lightGraph(steps[cursor.step]);
  drawDetails(cursor);
  // The end of a run or a turn is at its last row, however far that is from its first.
  const ends = span === undefined && ["agent_end", "turn_end"].includes(steps[cursor.step].type);
  if (ends) revealRow(cursor.span);
  revealRow(ends ? spans[cursor.span].last : cursor.span);
  drawWaterfall(cursor);
  clearTimeout(linking); // a browser takes only so many new addresses a second
  linking = setTimeout(() => history.replaceState(null, "", `#step=${cursor.step + 1}&row=${cursor.span + 1}`), 50);
}

function followLink() {
  const link = new URLSearchParams(location.hash.slice(1));
  const [step, row] = ["step", "row"].map((name) => (parseInt(link.get(name)) || 0) - 1);
  goTo(step, spans[row]?.index);
}

function select(span) {
  if (span) goTo(span.first, span.index);
}

function lightGraph({ source, type, dest, lit }) {
  for (const each of byId("machine").querySelectorAll(".current")) each.classList.remove("current");
  const [flow, ...inFlow] = lit;
  for (const id of [`state__${dest}`, `edge__${source}__${type}__${dest}`, ...inFlow]) {
    byId(id).classList.add("current");
  }
  if (!flow) return;
  for (const picture of byId("flows").children) picture.hidden = picture.id !== flow;
  const [stage, frame] = [byId(inFlow[0]), byId("flows")].map((node) => node.getBoundingClientRect());
  byId("flows").scrollTop += Math.min(0, stage.top - frame.top - 8) + Math.max(0, stage.bottom - frame.bottom + 8);
}

function showFlow(wanted) {
  byId("flows").hidden = byId("show-loop").ariaPressed = !wanted;
  byId("loop").hidden = byId("show-flow").ariaPressed = wanted;
}

const KEYS = {
  ArrowLeft: () => goTo(cursor.step - 1),
  ArrowRight: () => goTo(cursor.step + 1),
  ArrowUp: () => select(spans[cursor.span - 1]),
  ArrowDown: () => select(spans[cursor.span + 1]),
  PageUp: () => goTo(turns.findLast((turn) => turn.first < cursor.step)?.first ?? 0),
  PageDown: () => goTo(turns.find((turn) => turn.first > cursor.step)?.first ?? Infinity),
  Home: () => goTo(0),
  End: () => goTo(Infinity),
  n: () => select(problems.find((span) => span.index > cursor.span) ?? problems[0]),
  "/": () => search.select(),
};
const SCROLLING_KEYS = ["ArrowUp", "ArrowDown", "PageUp", "PageDown"];

function onKey(event) {
  if (event.target === search) {
    if (event.key === "Enter") select(nextFound(cursor.span, event.shiftKey));
    if (event.key === "Escape") viewport.focus();
    return;
  }
  const action = KEYS[event.key === "N" ? "n" : event.key];
  const reading = byId("details").contains(event.target) && SCROLLING_KEYS.includes(event.key);
  if (!action || reading || event.ctrlKey || event.altKey || event.metaKey) return;
  event.preventDefault();
  action();
}

function drawHeader() {
  const runs = spans.filter((span) => span.depth === 0);
  const { status, facts } = runs.at(-1);
  const name = (runs.length > 1 ? facts.Session : facts.Run) ?? "runs";
  const total = (kind) => count(spans.filter((span) => span.kind === kind).length);
  document.title = `${status} · ${name} · covo-fsm`;
  byId("run-id").textContent = name;
  byId("headline").append(badge(status));
  byId("began").textContent = dateOf(began);
  if (runs.length > 1) byId("totals").append(fact("Runs", count(runs.length)));
  byId("totals").append(
    fact("Duration", (runs.at(-1).end === null ? "≥ " : "") + duration(runLength)),
    fact("Turns", total("turn")),
    fact("Model calls", total("message")),
    fact("Tool calls", total("tool")),
    fact("Tokens in", count(tokens.input)),
    fact("Tokens out", count(tokens.output)),
  );
  if (cost) byId("totals").append(fact("Cost", cost));
}

document.addEventListener("keydown", onKey);
for (const button of document.querySelectorAll("[data-key]")) {
  button.addEventListener("click", KEYS[button.dataset.key]);
}
scrubber.max = steps.length - 1;
byId("position").style.width = `${2 * count(steps.length).length + 3}ch`;
scrubber.addEventListener("input", () => goTo(scrubber.valueAsNumber));
rows.addEventListener("click", (event) => select(spans[event.target.closest(".row")?.dataset.span]));
viewport.addEventListener("scroll", () => drawWaterfall(cursor));
new ResizeObserver(() => drawWaterfall(cursor)).observe(viewport);
byId("next-problem").disabled = problems.length === 0;
search.addEventListener("input", () => {
  found = new Set(search.value ? findRows(search.value.toLowerCase()) : []);
  select(nextFound(cursor.span - 1));
  drawWaterfall(cursor);
});
byId("show-flow").addEventListener("click", () => showFlow(true));
byId("show-loop").addEventListener("click", () => showFlow(false));
byId("show-flow").hidden = !byId("flows").children.length;
addEventListener("hashchange", followLink);
showFlow(!byId("show-flow").hidden);
drawHeader();
followLink();
