// The server's tables, as words and charts.

import { chart, html, short } from "./draw.js";

const percent = (p) => (p < 0.001 ? "under 0.1%" : p > 0.999 ? "over 99.9%" : `${(100 * p).toFixed(1)}%`);
const groups = (rows, key) => [...Map.groupBy(rows, (row) => row[key])];
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const amount = (model, x) => (model.unit ? `${short(x)} ${model.unit}${short(x) === "1" ? "" : "s"}` : `${short(x)} more`);
const when = (model, row, key) => row[`${key}_date`] ?? (model.unit ? amount(model, row[key]) : `${model.clock} ${short(row[key])}`);
const among = (p) => (p < 0.005 ? "fewer than 1" : p > 0.995 ? "over 99" : `about ${Math.round(100 * p)}`);
const possible = (answer, event) => answer.risks.some((row) => row.event === event && row.upper !== 0);
const list = (title, lines) => (lines.length ? [html("h2", {}, title), html("ul", {}, lines.map((line) => html("li", {}, line)))] : []);

export function risks(model, answer) {
  const rows = answer.risks ?? [];
  const lines = rows.filter((row) => possible(answer, row.event)).map((row) => [
    `${capital(model.labels[row.event])}${model.recurrent.includes(row.event) ? " (the next)" : ""}`,
    model.unit ? ` within ${amount(model, row.horizon - row.landmark)}` : "",
    row.horizon_date || !model.unit ? ` by ${when(model, row, "horizon")}: ` : ": ",
    html("strong", { "data-risk": row.risk }, percent(row.risk)),
    ` (${percent(row.lower)} to ${percent(row.upper)}), or ${among(row.risk)} in 100 such patients.`,
  ]);
  for (const [event] of groups(rows.filter((row) => !possible(answer, row.event)), "event")) lines.push(`${capital(model.labels[event])}: no risk from the patient's present state.`);
  const notes = [...new Set([...answer.warnings, ...rows.map((row) => row.note)])].filter(Boolean);
  return [
    ...list(rows.length ? `Risk from now (${when(model, rows[0], "landmark")})` : "", lines),
    ...notes.map((note) => html("p", { class: "slip" }, `Note: ${note}`)),
  ];
}

function table(model, title, rows, key, format) {
  if (!rows?.length) return [];
  const named = groups(rows, key);
  const head = html("tr", {}, html("td", {}), named[0][1].map((row) => html("th", { scope: "col" }, `At ${when(model, row, "horizon")}`)));
  const body = named.map(([name, own]) =>
    html("tr", {}, html("td", {}, model.labels[name]), own.map((row) => html("td", {}, row.upper === 0 ? "0" : `${format(row.estimate)} (${format(row.lower)} to ${format(row.upper)})`))),
  );
  return [html("h2", {}, title), html("table", {}, head, body)];
}

function riskChart(model, title, rows, key, options) {
  const series = groups(rows, "event").map(([event, own]) => ({
    name: model.labels[event],
    rows: [...(key === "horizon" ? [[own[0].landmark, 0, 0, 0]] : []), ...own.map((row) => [row[key], 100 * row.risk, 100 * row.lower, 100 * row.upper])],
  }));
  const top = Math.min(100, Math.max(10, 115 * Math.max(...rows.map((row) => row.upper))));
  return chart({ title, clock: model.clock, series, range: [0, top], unit: "%", ...options });
}

export function details(model, answer, threshold) {
  const charts = groups(answer.forecast ?? [], "marker").map(([marker, rows]) =>
    chart({
      title: `${model.markers[marker]}: measured and forecast`,
      clock: model.clock,
      series: [{ rows: rows.map((row) => [row.time, row.measured, row.measured_lower, row.measured_upper]) }],
      points: answer.measurements.filter((row) => row.marker === marker).map((row) => [row.time, row.observed]),
      now: rows[0].landmark,
    }),
  );
  if (answer.curve) charts.push(riskChart(model, "Risk from now on", answer.curve, "horizon"));
  if (groups(answer.changes ?? [], "landmark").length > 1) {
    const ahead = amount(model, answer.changes[0].horizon - answer.changes[0].landmark);
    charts.push(riskChart(model, `Risk within ${ahead}, from visit to visit`, answer.changes, "landmark", { dots: true }));
  }
  const times = (answer.times ?? []).filter((row) => possible(answer, row.event)).map((row) => {
    const interval = row.lower === null ? "" : ` (95% interval ${short(row.lower)} to ${row.upper === null ? "past the study's end" : short(row.upper)})`;
    return `${capital(model.labels[row.event])}: ${row.time === null ? "not within the study's follow-up" : `at ${when(model, row, "time")}`}${row.time === null ? "" : interval}.`;
  });
  return [
    html("div", { class: "charts" }, charts),
    ...list(`When the risk reaches ${short(100 * threshold)}%`, times),
    ...table(model, "The chance of being in each state", answer.states, "state", percent),
    ...table(model, "The expected number from now", answer.counts?.filter((row) => model.recurrent.includes(row.event)), "event", (count) => count.toFixed(2)),
    html("p", { class: "hint" }, "Brackets and bands are 95% credible intervals."),
  ];
}
