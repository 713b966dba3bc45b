// Whatever comes from the data goes into the page as a text node, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { rows, ranks } = data;
const slowRanks = new Set(data.slow_ranks.map((slow) => slow.rank));
const COLOURS = {
  fusion: "#0072b2", library: "#009e73", collective: "#d55e00", launcher: "#56b4e9",
  outside: "#e69f00", unattributed: "#cc79a7", idle: "#e6e9ee",
};
const HEAT_ROWS = 20, HEAT_LINE = 16, GUTTER = 64;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const make = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const draw = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("roofline").namespaceURI, tag), attributes, children);
const swatch = (kind) => make("i", { style: `background: ${COLOURS[kind]}`, title: kind });
const place = (row) => [row.region, row.module].filter(Boolean).join(".");
const named = (row) => [row.function, row.name].filter(Boolean).join(" / ");
const title = (row) => [named(row), row.direction, row.module || row.region].filter(Boolean).join(" \u00b7 ");
const fixed = (digits, unit = 1) => (x) => (x / unit).toFixed(digits);
const percent = (x) => `${Math.round(100 * x)}%`;
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const chosenRank = () => Number(byId("rank").value);

/** A row's measure on the rank at `position`, or with -1 its median. */
function measure(row, name, position = chosenRank()) {
  return position >= 0 && name in row.by_rank ? row.by_rank[name][position] : row[name];
}

/** `locate` gives the row, the rank's position and a remark for a point, or nothing. */
function pointAt(target, locate) {
  const tip = byId("tip");
  const found = (event) => {
    const box = target.getBoundingClientRect();
    return locate(event.clientX - box.left, event.clientY - box.top, box);
  };
  target.onmousemove = (event) => {
    const hit = found(event);
    tip.hidden = !hit;
    if (!hit) return;
    tip.textContent = `${title(hit.row)}\n${hit.remark}`;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - 370))}px`;
    tip.style.top = `${event.clientY + 14}px`;
  };
  target.onmouseleave = () => { tip.hidden = true; };
  target.onclick = (event) => {
    const hit = found(event);
    tip.hidden = true;
    if (hit) reveal(hit.row, hit.position);
  };
}

/** The position of the rank at `offset` pixels. Where ranks are too thin to point at, a slow one nearby wins. */
function rankAt(offset, pixels) {
  const near = (n) => pixels < 4 && slowRanks.has(ranks[n].rank) && Math.abs((n + 0.5) * pixels - offset) <= 2;
  return [...ranks.keys()].find(near) ?? Math.min(ranks.length - 1, Math.max(0, Math.floor(offset / pixels)));
}

function context(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return pen;
}

// Tables

/** A column is [head, value, format]; without a format it is text. Returns the function that fills the table. */
function sortable(table, columns, entries, finish) {
  let by = null, descending = true;
  function render() {
    const shown = entries();
    const present = columns.filter(([, value]) => shown.some((entry) => (value(entry) ?? "") !== ""));
    if (by) {
      const [, value, format] = by;
      const order = (a, b) => (format ? (a ?? -1e300) - (b ?? -1e300) : a.localeCompare(b));
      shown.sort((a, b) => (descending ? -1 : 1) * order(value(a), value(b)));
    }
    const heads = present.map((column) => {
      const head = make("th", { class: column[2] ? "" : "text" }, make("button", {}, column[0]));
      if (column === by) head.setAttribute("aria-sort", descending ? "descending" : "ascending");
      head.onclick = () => {
        descending = column === by ? !descending : Boolean(column[2]);
        by = column;
        render();
        table.querySelector("[aria-sort] button").focus({ preventScroll: true });
      };
      return head;
    });
    const body = make("tbody", {});
    for (const entry of shown) {
      const cells = present.map(([, value, format]) => {
        const x = value(entry);
        return format ? make("td", {}, x == null ? "" : format(x)) : make("td", { class: "text", title: x }, x);
      });
      finish(body.appendChild(make("tr", {}, ...cells)), entry);
    }
    table.replaceChildren(make("thead", {}, make("tr", {}, ...heads)), body);
  }
  render();
  return render;
}

const lines = new Map();
const NAMES = [["name", named], ["pass", (row) => row.direction], ["module", place]];
const measured = (head, name, format) => [head, (row) => measure(row, name), format];

function toggle(line, row) {
  const open = line.getAttribute("aria-expanded") === "true";
  line.setAttribute("aria-expanded", !open);
  if (open) return line.nextSibling.remove();
  const parts = [["Source", row.source], ["IR", row.ir], [row.kind === "fusion" ? "Kernel" : "Launcher", row.code]];
  const shown = parts.filter(([, text]) => text).flatMap(([name, text]) => [make("h3", {}, name), make("pre", {}, text)]);
  const cell = make("td", { colspan: line.children.length }, ...(shown.length ? shown : ["distfuse made no code for this."]));
  line.after(make("tr", { class: "detail" }, cell));
}

function rowTable() {
  const columns = [
    ...NAMES,
    measured("calls", "calls", (x) => (x ? String(Number(x.toPrecision(4))) : "")),
    measured("ms", "time_ms", fixed(3)),
    ["host ms", (row) => (row.device_ms == null ? null : measure(row, "host_ms")), fixed(3)],
    measured("wait ms", "wait_ms", fixed(3)),
    measured("transfer ms", "transfer_ms", fixed(3)),
    measured("MB", "bytes", fixed(1, 1e6)),
    measured("GFLOP", "flops", (x) => (x ? fixed(2, 1e9)(x) : "")),
    measured("of limit", "share", percent),
    measured("to win ms", "to_win_ms", fixed(3)),
    ["regs", (row) => row.registers, String],
    ["spills", (row) => row.spills, String],
  ];
  const entries = () => {
    const wanted = byId("filter").value.toLowerCase();
    const matches = (row) => [row.kind, title(row), place(row), row.source].join(" ").toLowerCase().includes(wanted);
    return rows.filter((row) => matches(row) && measure(row, "time_ms") != null);
  };
  return sortable(byId("rows"), columns, entries, (line, row) => {
    lines.set(row, fill(line, { tabindex: 0, "aria-expanded": false }, []));
    line.firstChild.prepend(swatch(row.kind));
    line.onclick = () => toggle(line, row);
    line.onkeydown = (event) => { if (event.key === "Enter") toggle(line, row); };
  });
}

function reveal(row, position = chosenRank()) {
  byId("rank").value = measure(row, "time_ms", position) == null ? -1 : position;
  byId("filter").value = "";
  renderRows();
  drawRoofline();
  toggle(lines.get(row), row);
  lines.get(row).scrollIntoView({ block: "center" });
}

function rankTable() {
  const of = (head, name, format = fixed(2)) => [head, (rank) => rank[name], format];
  const share = (head, name) => {
    const total = ranks.reduce((sum, rank) => sum + rank[name], 0);
    return ranks.length > 1 && total ? [[head, (rank) => (100 * rank[name]) / total, fixed(0)]] : [];
  };
  const columns = [
    of("rank", "rank", String), ["host", (rank) => rank.host], of("step", "step_ms"), of("waiting", "waiting_ms"),
    of("idle", "idle_ms"), of("outside distfuse", "outside_ms"), of("peak GiB", "peak_memory", fixed(2, 2 ** 30)),
    ...share("% of tokens", "tokens_computed"), ...share("% of expert load", "expert_rows"),
    of("limit GB/s", "bandwidth", fixed(0, 1e9)), of("graphs", "graphs", String), of("cached", "cache_hits", String),
    ["compile s", (rank) => Object.values(rank.compile_seconds).reduce((a, b) => a + b, 0), fixed(1)],
  ];
  const slowFirst = () => [...ranks].sort((a, b) => slowRanks.has(b.rank) - slowRanks.has(a.rank));
  sortable(byId("ranks"), columns, slowFirst, (line, rank) => line.classList.toggle("slow", slowRanks.has(rank.rank)));
}

function changeTable({ before_ms, after_ms, rows: changed }) {
  const whole = { name: "the whole step", direction: "", before_ms, after_ms, change_ms: after_ms - before_ms };
  const columns = [
    ...NAMES, ["before", (row) => row.before_ms, fixed(3)], ["after", (row) => row.after_ms, fixed(3)],
    ["change", (row) => row.change_ms, (x) => (x > 0 ? "+" : "") + x.toFixed(3)],
  ];
  byId("against").hidden = false;
  sortable(byId("against").querySelector("table"), columns, () => [whole, ...changed.slice(0, 12)], () => {});
}

// Pictures

function drawHeatMap() {
  const excess = byId("shade").value === "excess";
  const series = rows.map((row) => {
    const times = ranks.map((_, position) => measure(row, "time_ms", position) ?? 0);
    const floor = excess ? -largest(times.map((time) => -time)) : 0;
    return { row, times, values: times.map((time) => time - floor), most: largest(times) - floor };
  }).sort((a, b) => b.most - a.most).slice(0, HEAT_ROWS);
  const most = series[0].most, waits = ({ row }) => row.kind === "collective";
  series.sort((a, b) => waits(a) - waits(b)); // Causes first, and then the waiting that they lead to.
  byId("heat-names").replaceChildren(...series.map(({ row }) => {
    const name = make("div", { title: title(row) }, swatch(row.kind), title(row));
    name.onclick = () => reveal(row);
    return name;
  }));
  const canvas = byId("heat-map"), pen = context(canvas, HEAT_LINE * series.length);
  const width = canvas.clientWidth / ranks.length;
  series.forEach(({ values, row }, line) => {
    // So that one rank among hundreds stays visible, the slowest is painted last, and two pixels wide at least.
    // In a collective, that is the one that takes the least time.
    const sign = waits({ row }) ? -1 : 1;
    for (const position of [...values.keys()].sort((a, b) => sign * (values[a] - values[b]))) {
      const lightness = 97 - 67 * Math.sqrt(values[position] / (most || 1));
      pen.fillStyle = `hsl(${row.kind === "collective" ? 24 : 208} 75% ${lightness}%)`;
      const left = Math.min(Math.floor(position * width), canvas.clientWidth - 2);
      pen.fillRect(left, line * HEAT_LINE, Math.max(2, Math.ceil(width) - (width > 8)), HEAT_LINE - 1);
    }
  });
  const each = ranks.length <= 16;
  const ticks = each ? ranks : [0, 1, 2, 3, 4].map((n) => ranks[Math.round((n * (ranks.length - 1)) / 4)]);
  byId("heat-ranks").className = each ? "each" : "";
  byId("heat-ranks").replaceChildren(...ticks.map(({ rank }) =>
    make("span", { class: slowRanks.has(rank) ? "slow" : "" }, (ticks.length <= 8 ? "rank " : "") + rank)));
  byId("heat-scale").textContent =
    `Darkest: ${most.toFixed(2)} ms a step. The ${series.length} largest of ${rows.length} rows. Click a cell for its code.`;
  pointAt(canvas, (x, y) => {
    const position = rankAt(x, width);
    const found = series[Math.floor(y / HEAT_LINE)];
    return found && { row: found.row, position, remark: `rank ${ranks[position].rank}: ${found.times[position].toFixed(3)} ms` };
  });
}

function drawRoofline() {
  const svg = byId("roofline"), rank = ranks[Math.max(chosenRank(), 0)];
  const LEFT = 62, RIGHT = 510, TOP = 10, BOTTOM = 302, FEWEST = 0.1;
  const dots = rows.filter((row) => measure(row, "share") != null).map((row) => {
    const [bytes, flops, ms] = ["bytes", "flops", "time_ms"].map((name) => measure(row, name));
    const intensity = Math.max(flops / bytes, FEWEST);
    return { row, ms, intensity, rate: (intensity * bytes * 1e3) / ms };
  });
  if (!dots.length || !rank.bandwidth) return svg.replaceChildren(draw("text", { x: LEFT, y: 30 }, "No row has a known limit."));
  const roofs = Object.entries(rank.matrix_rates);
  const decades = (values) => [
    Math.floor(Math.log10(-largest(values.map((x) => -x)))), Math.ceil(Math.log10(1.2 * largest(values))),
  ];
  const [x0, x1] = decades([FEWEST, 10, ...dots.map((dot) => dot.intensity), ...roofs.map(([, rate]) => rate / rank.bandwidth)]);
  const highest = roofs.length ? roofs.map(([, rate]) => rate) : [rank.bandwidth * 10 ** x1];
  const [y0, y1] = decades([FEWEST * rank.bandwidth, ...dots.map((dot) => dot.rate), ...highest]);
  const x = (value) => LEFT + ((RIGHT - LEFT) * (Math.log10(value) - x0)) / (x1 - x0);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * (Math.log10(value) - y0)) / (y1 - y0);
  const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
  const si = (value) => {
    const power = Math.max(0, Math.min(5, Math.floor(Math.log10(value) / 3 + 1e-9)));
    return `${short.format(value / 1000 ** power)} ${" kMGTP"[power]}`.trim();
  };
  const parts = [];
  for (let n = x0; n <= x1; n++) {
    parts.push(draw("line", { class: "grid", x1: x(10 ** n), x2: x(10 ** n), y1: TOP, y2: BOTTOM }));
    parts.push(draw("text", { x: x(10 ** n), y: BOTTOM + 15, "text-anchor": "middle" }, si(10 ** n)));
  }
  for (let n = y0; n <= y1; n++) {
    parts.push(draw("line", { class: "grid", x1: LEFT, x2: RIGHT, y1: y(10 ** n), y2: y(10 ** n) }));
    parts.push(draw("text", { x: LEFT - 8, y: y(10 ** n) + 4, "text-anchor": "end" }, si(10 ** n)));
  }
  for (const rate of highest) {
    const corners = [[10 ** x0, rank.bandwidth * 10 ** x0], [rate / rank.bandwidth, rate], [10 ** x1, rate]];
    parts.push(draw("polyline", { class: "roof", points: corners.map(([a, b]) => `${x(a)},${y(b)}`).join(" ") }));
  }
  const limits = [`${si(rank.bandwidth)}B/s`, ...roofs.map(([dtype, rate]) => `${dtype}: ${si(rate)}FLOP/s`)];
  limits.forEach((text, n) => parts.push(draw("text", { x: LEFT + 6, y: TOP + 14 * (n + 1) }, text)));
  parts.push(draw("text", { x: (LEFT + RIGHT) / 2, y: 335, "text-anchor": "middle" }, "FLOPs a byte"));
  parts.push(draw("text", { transform: "translate(9 156) rotate(-90)", "text-anchor": "middle" }, "FLOPs a second"));
  const longest = largest(dots.map((dot) => dot.ms));
  for (const { row, ms, intensity, rate } of dots) {
    const radius = Math.max(2.5, 13 * Math.sqrt(ms / longest));
    const dot = draw("circle", { cx: x(intensity), cy: y(rate), r: radius, fill: COLOURS[row.kind] });
    pointAt(dot, () => ({ row, remark: `${ms.toFixed(3)} ms, ${percent(measure(row, "share"))} of its limit` }));
    parts.push(dot);
  }
  svg.replaceChildren(...parts);
}

function drawTimeline() {
  const { timeline } = data, canvas = byId("timeline");
  const height = Math.max(1, Math.min(28, Math.floor(520 / ranks.length)));
  const pen = context(canvas, height * ranks.length), scale = (canvas.clientWidth - GUTTER) / timeline.samples;
  // With room, collectives get a strip of their own under the work that they overlap.
  const strips = height >= 8 ? [[0, 0.6 * height], [0.6 * height, 0.28 * height]] : [[0, height], [0, height]];
  const stacked = height < 8, labelled = [];
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  timeline.ranks.forEach((tracks, position) => {
    pen.fillStyle = COLOURS.idle;
    pen.fillRect(GUTTER, position * height, timeline.samples * scale, strips[0][1]);
    for (const track of [1, 0]) {
      const runs = tracks[track], [top, thickness] = strips[track];
      for (let n = 0, sample = 0; n < runs.length; sample += runs[n + 1], n += 2) {
        if (runs[n] < 0) continue;
        const left = Math.round(GUTTER + sample * scale), right = Math.round(GUTTER + (sample + runs[n + 1]) * scale);
        pen.fillStyle = COLOURS[rows[runs[n]].kind];
        pen.fillRect(left, position * height + top, right - left, thickness);
      }
    }
  });
  const slow = (position) => slowRanks.has(ranks[position].rank);
  const every = 2 ** Math.ceil(Math.log2(Math.max(1, 16 / height)));
  for (const position of [...ranks.keys()].filter((n) => slow(n) || n % every === 0).sort((a, b) => slow(b) - slow(a))) {
    const middle = Math.max(6, Math.min((position + 0.4) * height, height * ranks.length - 6));
    if (labelled.some((other) => Math.abs(other - middle) < 12)) continue;
    labelled.push(middle);
    pen.fillStyle = slow(position) ? "#b3261e" : "#566172";
    pen.fillText(`rank ${ranks[position].rank}`, 0, middle);
  }
  pointAt(canvas, (x, y) => {
    const position = rankAt(y, height), sample = (x - GUTTER) / scale, tracks = timeline.ranks[position];
    if (sample < 0) return null;
    for (const runs of !stacked && y % height >= strips[1][0] ? [tracks[1]] : tracks) {
      let n = 0;
      for (let end = runs[1]; end <= sample; end += runs[n + 1]) n += 2;
      const remark = `rank ${ranks[position].rank}, at ${((sample * timeline.ms) / timeline.samples).toFixed(2)} ms`;
      if (runs[n] >= 0) return { row: rows[runs[n]], position, remark };
    }
    return null;
  });
}

// The page

const items = (id, texts) => byId(id).append(...texts.map((text) => make("li", {}, text)));
byId("headline").textContent = data.headline;
items("problems", [...data.problems, ...(data.against?.problems ?? []).map((text) => `In the other run: ${text}`)]);
items("findings", data.findings);
items("compiling", data.compiling);
byId("rank").append(new Option("median of the ranks", -1), ...ranks.map(({ rank }, n) => new Option(`rank ${rank}`, n)));
byId("shade").value = ranks.length > 1 ? "excess" : "time";
byId("timeline-title").textContent = `Step ${data.timeline.step}, rank by rank`;
byId("timeline-axis").append(...[0, 1, 2, 3, 4].map((n) => make("span", {}, `${((n * data.timeline.ms) / 4).toFixed(1)} ms`)));
byId("legend").append(...Object.keys(COLOURS).filter((kind) => rows.some((row) => row.kind === kind))
  .map((kind) => make("span", {}, swatch(kind), kind)));

const renderRows = rowTable();
rankTable();
if (data.against) changeTable(data.against);
drawRoofline();
byId("filter").oninput = renderRows;
byId("rank").onchange = () => { renderRows(); drawRoofline(); };
byId("shade").onchange = drawHeatMap;
onresize = () => { drawHeatMap(); drawTimeline(); };
onresize();
