// Lines with bands against time, and a picture of a hundred patients.

import { html, svg } from "./elements.js";
import { roundTicks, short } from "./words.js";

const COLOURS = ["#0b5d9b", "#c85200", "#007a5a", "#a8437f", "#8a6000", "#555555"];
const [WIDTH, HEIGHT, TOP, BOTTOM, RIGHT, LETTER] = [340, 210, 16, 38, 22, 9];

function logTicks(low, high) {
  const decades = Math.log10(high / low);
  const multiples = decades < 2.2 ? [1, 2, 5] : decades < 3.5 ? [1, 3] : [1];
  const ticks = [];
  for (let power = Math.floor(Math.log10(low)); 10 ** power <= high; power += Math.ceil(decades / 7)) {
    ticks.push(...multiples.map((multiple) => multiple * 10 ** power));
  }
  return decades < 0.7 ? roundTicks(low, high) : ticks.filter((tick) => tick >= low && tick <= high);
}

// Each series has a name, and rows of [time, estimate, lower, upper]. Points are [time, value].
// Whatever lies outside `range` is marked by arrows, and `caption` should say how far it goes.
export function chart({ title, caption, clock, series, points = [], range, isLog = false, unit = "", dots = false }) {
  const [low, high] = range[1] > range[0] ? range : [range[0], range[0] + 1];
  const times = [...series.flatMap((line) => line.rows), ...points].map((row) => row[0]);
  const [start, end] = [Math.min(...times), Math.max(...times)];
  const ticks = (isLog ? logTicks : roundTicks)(low, high).map((value) => [value, short(value) + unit]);
  const left = 6 + LETTER * Math.max(...ticks.map(([, label]) => label.length));
  const scaled = isLog ? Math.log : (value) => value;
  const share = (value) => (scaled(Math.min(Math.max(value, low), high)) - scaled(low)) / (scaled(high) - scaled(low));
  const x = (time) => left + 6 + ((time - start) / (end - start || 1)) * (WIDTH - left - 6 - RIGHT);
  const y = (value) => HEIGHT - BOTTOM - share(value) * (HEIGHT - BOTTOM - TOP);

  const path = (rows, k) => rows.map((row) => `${x(row[0])},${y(row[k])}`).join(" ");
  const dot = ([time, value], fill) => svg("circle", { cx: x(time), cy: y(value), r: 3.2, fill });
  const text = (across, down, anchor, words) => svg("text", { x: across, y: down, "text-anchor": anchor }, words);
  const arrow = (time, edge, up, fill) =>
    svg("path", { class: "cut", d: `M${x(time) - 4},${y(edge)} h8 l-4,${up ? -8 : 8} z`, fill });
  const lines = series.map(({ rows, hasBand = true }, k) => {
    const colour = COLOURS[k % COLOURS.length];
    return [
      hasBand && svg("polygon", { points: `${path(rows, 2)} ${path([...rows].reverse(), 3)}`, fill: colour, opacity: 0.16 }),
      svg("polyline", { points: path(rows.filter((row) => row[1] <= high && row[1] >= low), 1), fill: "none", stroke: colour, "stroke-width": 2 }),
      dots ? rows.map((row) => dot(row, colour)) : [],
      rows.filter((row) => hasBand && row[3] > high).map((row) => arrow(row[0], high, true, colour)),
      rows.filter((row) => hasBand && row[2] < low).map((row) => arrow(row[0], low, false, colour)),
    ];
  });
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    ticks.map(([value, label]) => [
      svg("line", { x1: left, x2: WIDTH - RIGHT + 6, y1: y(value), y2: y(value), stroke: "#e2e5e8" }),
      text(left - 4, y(value) + 4, "end", label),
    ]),
    clock.ticks(start, end > start ? end : start + 1).map(([time, label]) => [
      svg("line", { x1: x(time), x2: x(time), y1: HEIGHT - BOTTOM, y2: HEIGHT - BOTTOM + 4, stroke: "#777" }),
      text(x(time), HEIGHT - BOTTOM + 17, "middle", label),
    ]),
    text((WIDTH + left) / 2, HEIGHT - 4, "middle", clock.axis),
    svg("line", { x1: x(clock.now), x2: x(clock.now), y1: TOP - 2, y2: HEIGHT - BOTTOM, stroke: "#666", "stroke-dasharray": "3" }),
    clock.isDated && text(x(clock.now), TOP - 5, "middle", "now"),
    lines,
    points.map((point) => dot(point, "#1c2329")),
  );
  const keys = series.length < 2 ? [] : series.map((line, k) => {
    const key = html("span", { class: "key" }, `━ ${line.name}`);
    key.style.color = COLOURS[k % COLOURS.length];
    return key;
  });
  return html("figure", dots ? { class: "changes" } : {}, html("h3", {}, title), picture, html("figcaption", {}, keys, caption));
}

// An icon array, which people read more surely than a percentage.
export function hundred(count) {
  const icons = Array.from({ length: 100 }, (_, k) =>
    svg("circle", { cx: 6 + 12 * (k % 20), cy: 6 + 12 * Math.floor(k / 20), r: 4.6, fill: k < count ? COLOURS[0] : "#d3dae0" }),
  );
  return svg("svg", { class: "hundred", viewBox: "0 0 240 60", "aria-hidden": true }, icons);
}
