// Only the rows in view exist. The time axis fits the runs in view or, if those are long, the whole
// turns in view: the thousandth turn is as quick to draw, and as easy to read, as the first.

const viewport = byId("viewport");
const rows = byId("rows");
const ROW_HEIGHT = parseFloat(getComputedStyle(rows).getPropertyValue("--row"));
const TICK_WIDTH = 60;
const LONG_RUN = 150; // rows
rows.style.height = `${spans.length * ROW_HEIGHT}px`;

function drawWaterfall(cursor) {
  const top = Math.floor(Math.max(0, viewport.scrollTop) / ROW_HEIGHT);
  const visible = spans.slice(top, top + Math.ceil(viewport.clientHeight / ROW_HEIGHT) + 1);
  const [from, to] = timeRange(visible);
  const place = (time) => Math.min(100, Math.max(0, (100 * (time - from)) / (to - from)));
  const now = steps[cursor.step].time;
  drawAxis(from, to, place);
  rows.classList.toggle("elsewhere", now < from || now > to);
  rows.style.setProperty("--now", `${place(now)}%`);
  rows.replaceChildren(...visible.map((span) => row(span, cursor, place)));
  viewport.setAttribute("aria-activedescendant", `row-${cursor.span}`);
}

function timeRange(visible) {
  if (!visible.length) return [0, runLength || 0.001];
  const whole = (span) => (span.run.last - span.run.index < LONG_RUN ? span.run : span.turn);
  const from = Math.max(0, Math.min(...visible.map((span) => whole(span).start)));
  const inner = visible.map(whole).filter((span) => span.kind !== "run" || span.last - span.index < LONG_RUN);
  return [from, Math.max(from + 1e-5, ...inner.map(endOf))];
}

function drawAxis(from, to, place) {
  const least = (to - from) / Math.max(1, byId("axis").clientWidth / TICK_WIDTH);
  const power = 10 ** Math.floor(Math.log10(least));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
  const [scale, unit] = to < 1 ? [1000, "ms"] : [1, "s"];
  const digits = Math.max(0, -Math.floor(Math.log10(gap * scale) + 1e-9));
  const ticks = [];
  for (let n = Math.ceil(from / gap); n * gap <= to; n++) {
    const tick = element("span", "tick", `${(n * gap * scale).toFixed(digits)} ${unit}`);
    tick.style.left = `${place(n * gap)}%`;
    ticks.push(tick);
  }
  byId("axis").replaceChildren(...ticks);
}

function row(span, cursor, place) {
  const name = element("div", "name", element("i", "icon"), element("bdi", "title", span.name));
  name.style.setProperty("--depth", span.depth);
  if (span.status !== "completed") name.append(badge(span.status));
  if (span.facts.Changed) name.append(element("span", "badge changed", "± request"));
  name.append(element("bdi", "preview", span.preview));

  const [left, right] = [place(span.start), place(endOf(span))];
  const bar = element("div", span.end === span.start ? "moment" : "bar");
  bar.style.left = `${left}%`;
  if (span.end !== span.start) bar.style.width = `${right - left}%`;
  if (span.first_output !== null && right > left) {
    bar.style.setProperty("--wait", `${(100 * (place(span.first_output) - left)) / (right - left)}%`);
  }

  const track = element("div", "track", bar);
  const length = element("div", "length", lengthOf(span));
  const node = element("div", `row ${span.kind} ${span.status}`, name, track, length);
  node.id = `row-${span.index}`;
  node.role = "option";
  node.ariaSelected = span.index === cursor.span;
  node.dataset.span = span.index;
  node.classList.toggle("ahead", span.first > cursor.step);
  node.classList.toggle("found", found.has(span));
  node.style.top = `${span.index * ROW_HEIGHT}px`;
  return node;
}

function revealRow(index) {
  const margin = Math.min(2 * ROW_HEIGHT, viewport.clientHeight / 4);
  const highest = index * ROW_HEIGHT - margin;
  const lowest = (index + 1) * ROW_HEIGHT + margin - viewport.clientHeight;
  viewport.scrollTop = Math.min(highest, Math.max(lowest, viewport.scrollTop));
}
