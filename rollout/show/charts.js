// The page's charts. Plotly reads tags in its labels, so each string of the user's goes through `plain`.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

/** An element. A child that is a string stays text. */
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

const HUES = ["#2f81f7", "#e09a00", "#1fa863", "#a561e8", "#0fb0c0", "#e36aa6", "#8c6d4f", "#8b95a3"];
const CAUSE_HUES = {
  queue: "#b8c0cc", kv_room: "#e09a00", prefill: "#0fb0c0", recompute: "#a561e8", decode: "#2f81f7",
  tools: "#1fa863", stragglers: "#e36aa6", sync: "#e5484d", source: "#8c6d4f", trainer: "#5d6777",
};
const VIEWS = { trainer: "the trainer", engines: "the engines", runs: "the runs" };
const GRID = "rgba(139, 149, 163, 0.22)";
const MOST_RUNS = 160;
const MOST_TURNS = 1000;

const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const date = (seconds) => new Date(seconds * 1000).toISOString().slice(0, -1);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const known = (values) => values.some((value) => value !== null);
const causeName = (cause) => (cause === "kv_room" ? "KV room" : plain(cause));

function duration(seconds) {
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 2 : 0)} s`;
  return seconds < 6000 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function plot(element, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: GRID, zerolinecolor: GRID, automargin: true };
  return Plotly.react(
    element,
    traces,
    {
      height: 230,
      margin: { l: 10, r: 10, t: 8, b: 10 },
      font: { family: "system-ui, sans-serif", size: 11, color: "#7d8796" },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
      xaxis: { ...axis, ...xaxis },
      yaxis: { ...axis, fixedrange: true, ...yaxis },
      ...layout,
    },
    { displayModeBar: false, responsive: true, showTips: false },
  );
}

const steps = data.steps;
const stepRows = steps.x.map((_, row) => row);
const stepLabel = (row) => (data.writers.length > 1 ? `${data.writers[steps.writer[row]]}, ` : "") + steps.label[row];

/** A few ticks for an axis whose places are not the steps or versions themselves. */
function namedTicks(place) {
  const rows = stepRows.filter((row) => row % Math.ceil(stepRows.length / 8) === 0);
  return { tickvals: rows.map(place), ticktext: rows.map((row) => String(steps.last[row] ?? "")) };
}

/** A line for each writer, so that a step which came again after a restart is drawn again. */
function lines(column, name, { hue, dash, width = 1.8 } = {}) {
  return [...new Set(steps.writer)].map((writer, order) => {
    const rows = stepRows.filter((row) => steps.writer[row] === writer);
    const color = hue ?? HUES[writer % HUES.length];
    return {
      x: rows.map((row) => steps.x[row]),
      y: rows.map((row) => steps[column][row]),
      customdata: rows,
      text: rows.map((row) => `${stepLabel(row)}<br>${plain(name)}`),
      hovertemplate: "%{text}: %{y:,.4~r}<extra></extra>",
      name: plain(name.length > 24 ? `${name.slice(0, 23)}…` : name),
      legendgroup: column,
      showlegend: order === 0,
      mode: rows.length > 60 ? "lines" : "lines+markers",
      marker: { size: dash ? 3 : 5, color },
      line: { color, dash, width: dash ? 1 : width },
    };
  });
}

function drawByStep(onChoose) {
  const parts = Object.keys(steps).filter((name) => name.startsWith("part/"));
  const takenDiffers = known(steps.taken_reward) && steps.taken_reward.some((value, row) => value !== steps.reward[row]);
  const charts = {
    Reward: ["reward", [
      ...lines("reward", "mean"),
      ...(takenDiffers ? lines("taken_reward", "taken", { dash: "dot" }) : []),
    ]],
    "Its parts": [parts[0], parts.flatMap((part, order) => lines(part, part.slice(5), { hue: HUES.at(-1 - order) }))],
    "Length, in sampled tokens": ["length", [...lines("length", "mean"), ...lines("longest", "most", { dash: "dot" })]],
    Staleness: ["staleness", [...lines("staleness", "mean"), ...lines("stalest", "most", { dash: "dot" })]],
    Throughput: ["tokens_per_s", lines("tokens_per_s", "sampled tokens/s")],
  };
  const isShifted = data.axis === "version" && data.writers.length > 1;
  const xaxis = isShifted || steps.x.length < 8 ? namedTicks((row) => steps.x[row]) : {};
  const shown = Object.entries(charts).filter(([, [column]]) => column && known(steps[column]));
  const elements = shown.map(([title]) => byId("by-step").appendChild(make("div", "", make("h3", "", title), make("div"))));
  shown.forEach(([, [column, traces]], order) => {
    const element = elements[order].lastChild;
    element.id = `chart-${column.split("/")[0]}`;
    plot(element, traces, { xaxis, yaxis: { rangemode: column === "reward" ? "normal" : "tozero" }, showlegend: true });
    element.on("plotly_click", ({ points }) => onChoose(points[0].customdata));
  });
  document.querySelectorAll(".writers td:first-child").forEach((cell, writer) => {
    cell.prepend(make("span", "writer"));
    cell.firstChild.style.background = HUES[writer % HUES.length];
  });
}

function drawTime(onChoose) {
  const views = Object.keys(data.time);
  if (!views.length) return;
  byId("time").hidden = false;
  const causes = [...new Set([...data.causes, ...views.flatMap((view) => Object.keys(data.time[view]))])];
  const bar = (cause) => ({ type: "bar", name: causeName(cause), marker: { color: CAUSE_HUES[cause] } });
  const whole = causes
    .filter((cause) => views.some((view) => data.time[view][cause] > 0))
    .map((cause) => {
      const shares = views.map((view) => (data.time[view][cause] ?? 0) / sum(Object.values(data.time[view])));
      return {
        ...bar(cause),
        orientation: "h",
        x: shares,
        y: views.map((view) => VIEWS[view]),
        text: shares.map((share) => (share > 0.08 ? `${causeName(cause)}<br>${Math.round(share * 100)}%` : "")),
        textposition: "inside",
        insidetextanchor: "middle",
        textangle: 0,
        insidetextfont: { color: cause === "queue" ? "#1c2330" : "#fff" },
        hovertext: views.map((view) => `${causeName(cause)}: ${duration(data.time[view][cause] ?? 0)}`),
        hovertemplate: "%{hovertext}, %{x:.1%}<extra></extra>",
      };
    });
  plot(byId("time-whole"), whole, {
    barmode: "stack",
    showlegend: true,
    xaxis: { tickformat: ".0%", range: [0, 1], fixedrange: true },
    yaxis: { autorange: "reversed", ticksuffix: " " },
  });

  const choice = byId("time-view");
  choice.append(...views.map((view) => new Option(VIEWS[view], view)));
  choice.onchange = () => {
    const seconds = steps.time[choice.value] ?? {};
    const traces = causes
      .filter((cause) => seconds[cause]?.some(Boolean))
      .map((cause) => ({
        ...bar(cause),
        x: stepRows,
        y: seconds[cause],
        hovertext: stepRows.map((row) => `${stepLabel(row)}<br>${causeName(cause)}: ${duration(seconds[cause][row])}`),
        hoverinfo: "text",
      }));
    plot(byId("time-steps"), traces, {
      barmode: "stack",
      bargap: stepRows.length > 60 ? 0 : 0.15,
      showlegend: false,
      xaxis: namedTicks((row) => row),
      yaxis: { ticksuffix: " s" },
      shapes: stepRows
        .filter((row) => row && steps.writer[row] !== steps.writer[row - 1])
        .map((row) => ({ type: "line", x0: row - 0.5, x1: row - 0.5, yref: "paper", y0: 0, y1: 1, line: { dash: "dot" } })),
    });
  };
  choice.onchange();
  byId("time-steps").on("plotly_click", ({ points }) => onChoose(points[0].x));
}

/** The syncs between two times, as marks at `height`. With `depth` each also has a line down to there. */
function syncTraces(from, to, height, depth) {
  const syncs = data.syncs.filter((sync) => sync.began_at + sync.total_s >= from && sync.began_at <= to);
  const marks = {
    name: "sync",
    x: syncs.map((sync) => date(sync.began_at + sync.total_s)),
    y: syncs.map(() => height),
    mode: "markers",
    marker: { color: CAUSE_HUES.sync, symbol: "triangle-down", size: syncs.length > 200 ? 3 : 8 },
    hoverinfo: "text",
    hovertext: syncs.map((sync) =>
      [
        `sync to version ${sync.version}${sync.step === null ? "" : `, step ${sync.step}`}`,
        ...(sync.adapter ? [`adapter ${plain(sync.adapter)}`] : []),
        `${duration(sync.total_s)}, with a pause of ${duration(sync.paused_s)}`,
      ].join("<br>"),
    ),
  };
  if (depth === undefined || syncs.length > 200) return [marks];
  const x = marks.x.flatMap((at) => [at, at, null]);
  const y = marks.x.flatMap(() => [height, depth, null]);
  return [marks, { x, y, mode: "lines", line: { color: CAUSE_HUES.sync, width: 1 }, hoverinfo: "skip", showlegend: false }];
}

function drawRunning() {
  if (!data.running) return;
  byId("timeline").hidden = false;
  const { at, runs } = data.running;
  const line = { x: at.map(date), y: runs, fill: "tozeroy", mode: "lines", line: { shape: "hv", width: 1, color: HUES[0] } };
  const traces = [{ ...line, hovertemplate: "%{x}<br>%{y} runs<extra></extra>" }];
  traces.push(...syncTraces(-Infinity, Infinity, Math.max(...runs) * 1.1));
  plot(byId("running"), traces, { height: 130, showlegend: false, xaxis: { type: "date" } });
}

/** A row for each run of those groups, with each turn's wait for tools, queue, prefill and decoding. */
function drawRuns(groups, onChoose) {
  if (!data.running) return;
  const all = groups.flatMap((group) =>
    group.runs.map((run) => ({ group, run, turns: run.leaves.flatMap((leaf) => leaf.timings) })),
  );
  const timed = all.filter(({ turns }) => turns.length);
  let room = MOST_TURNS;
  const rows = timed
    .slice(0, MOST_RUNS)
    .filter(({ turns }, row) => (room -= turns.length) >= 0 || !row)
    .sort((a, b) => a.turns[0][0] - b.turns[0][0]);
  byId("runs-note").textContent =
    `${rows.length < timed.length ? `The latest ${rows.length} of the ${timed.length.toLocaleString("en")}` : "Those"}` +
    " on this page that pass the filters below. Click one to read it.";
  const causes = ["tools", "queue", "prefill", "decode"];
  const traces = causes.map((cause) => ({
    type: "bar", orientation: "h", name: cause, marker: { color: CAUSE_HUES[cause], line: { width: 0 } },
    hoverinfo: "text", width: 0.8, base: [], x: [], y: [], hovertext: [],
  }));
  let [from, to] = [Infinity, -Infinity];
  rows.forEach(({ group, run, turns }, row) => {
    for (const [beganAt, ...rest] of turns) {
      let at = beganAt - rest[0];
      from = Math.min(from, at);
      traces.forEach((trace, cause) => {
        if (!(rest[cause] > 0)) return;
        trace.base.push(date(at));
        trace.x.push(rest[cause] * 1000);
        trace.y.push(row);
        const engine = cause && rest[4] ? ` on ${plain(rest[4])}` : "";
        trace.hovertext.push(`trajectory ${run.leaves[0].number}, ${group.label}<br>${trace.name}: ${duration(rest[cause])}${engine}`);
        at += rest[cause];
      });
      to = Math.max(to, at);
    }
  });
  const element = byId("runs");
  plot(element, [...traces, ...syncTraces(from, to, -1 - rows.length / 40, rows.length)], {
    height: Math.min(90 + rows.length * 12, 380),
    barmode: "overlay",
    hovermode: "closest",
    showlegend: true,
    xaxis: { type: "date" },
    yaxis: { autorange: "reversed", visible: false, fixedrange: false },
  });
  element.removeAllListeners("plotly_click");
  element.on("plotly_click", ({ points: [point] }) => point.data.type === "bar" && onChoose(rows[point.y].group));
}
