// Elements and charts. Text only ever enters the page as text.

const SVG = "http://www.w3.org/2000/svg";
const COLOURS = ["#0072b2", "#d55e00", "#007a5a", "#b5508c", "#9a6a00", "#555555"];
const [WIDTH, HEIGHT, LEFT, BOTTOM] = [320, 200, 44, 34];

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat());
  return node;
}
export const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => filled(document.createElementNS(SVG, tag), attributes, children);
export const short = (x) => String(Number(x.toPrecision(3)));

function ticks(low, high) {
  const rough = (high - low) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((multiple) => multiple * unit >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, k) => (first + k) * step);
}

// Each series has a name, and rows of [x, y, lower, upper]. Points are [x, y].
export function chart({ title, clock, series, points = [], now, range, unit = "", dots = false }) {
  const rows = series.flatMap((own) => own.rows);
  const xs = [...rows, ...points].map((row) => row[0]);
  const middles = [...rows, ...points].map((row) => row[1]);
  const [least, most] = [Math.min(...middles), Math.max(...middles)];
  // A band that explodes must not flatten everything else.
  const reach = 2 * Math.max(most - least, Math.abs(most));
  const bottom = Math.max(Math.min(least, ...rows.map((row) => row[2])), least - reach);
  const top = Math.min(Math.max(most, ...rows.map((row) => row[3])), most + reach);
  const [low, high] = range ?? [bottom > 0 && bottom < top / 3 ? 0 : bottom, top];
  const [start, end] = [Math.min(...xs), Math.max(...xs)];
  const x = (t) => LEFT + 4 + ((t - start) / (end - start || 1)) * (WIDTH - LEFT - 16);
  const y = (v) => HEIGHT - BOTTOM - ((Math.min(Math.max(v, low), high) - low) / (high - low || 1)) * (HEIGHT - BOTTOM - 8);
  const path = (own, k) => own.map((row) => `${x(row[0])},${y(row[k])}`).join(" ");
  const dot = ([t, v], fill) => svg("circle", { cx: x(t), cy: y(v), r: 3, fill });
  const text = (left, top, anchor, words) => svg("text", { x: left, y: top, "text-anchor": anchor, fill: "#444" }, words);
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    ticks(low, high > low ? high : low + 1).flatMap((v) => [
      svg("line", { x1: LEFT, x2: WIDTH, y1: y(v), y2: y(v), stroke: "#e4e4e4" }),
      text(LEFT - 4, y(v) + 4, "end", Number(v.toPrecision(6)) + unit),
    ]),
    ticks(start, end > start ? end : start + 1).map((t) => text(x(t), HEIGHT - BOTTOM + 14, "middle", String(Number(t.toPrecision(6))))),
    text((WIDTH + LEFT) / 2, HEIGHT - 4, "middle", clock),
    now === undefined ? [] : svg("line", { x1: x(now), x2: x(now), y1: 4, y2: HEIGHT - BOTTOM, stroke: "#777", "stroke-dasharray": "3" }),
    series.flatMap((own, k) => {
      const colour = COLOURS[k % COLOURS.length];
      return [
        svg("polygon", { points: `${path(own.rows, 2)} ${path(own.rows.toReversed(), 3)}`, fill: colour, opacity: 0.15 }),
        svg("polyline", { points: path(own.rows, 1), fill: "none", stroke: colour, "stroke-width": 2 }),
        ...(dots ? own.rows.map((row) => dot(row, colour)) : []),
      ];
    }),
    points.map((point) => dot(point, "#222")),
  );
  const keys = series.filter((own) => own.name).map((own, k) => {
    const key = html("span", { class: "key" }, `― ${own.name}`);
    key.style.color = COLOURS[k % COLOURS.length];
    return key;
  });
  return html("figure", {}, html("figcaption", {}, html("h2", {}, title)), picture, keys);
}
