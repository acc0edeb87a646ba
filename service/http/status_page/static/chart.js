// Line charts as plain SVG, each with its legend.

import { create } from "./dom.js";

const HEIGHT = 270;
const MARGIN = { right: 18, top: 8, bottom: 40 };
const TITLE_WIDTH = 30;
const LETTER_WIDTH = 7;
const PIXELS_PER_TICK = { x: 55, y: 36 }; // at least

const drawn = new WeakMap(); // what each box shows

function svg(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// Maps the span of `values` onto the pixels `from` to `to`, with ticks at round numbers.
function axis(values, padding, from, to, pixelsPerTick) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const room = most > least ? (most - least) * padding : most / 10 || 1;
  const [low, high] = [Math.max(0, least - room), most + room];
  const rough = (high - low) / Math.min(8, Math.max(2, Math.abs(to - from) / pixelsPerTick));
  const step = [1, 2, 5, 10].map((round) => round * 10 ** Math.floor(Math.log10(rough))).find((size) => size >= rough);
  const first = Math.ceil(low / step);
  const ticks = Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
  return { ticks, pixel: (value) => from + ((value - low) / (high - low)) * (to - from) };
}

function plot(width, titles, series) {
  const points = series.flatMap((each) => each.points);
  const [top, bottom, right] = [MARGIN.top, HEIGHT - MARGIN.bottom, width - MARGIN.right];
  const y = axis(points.map((point) => point[1]), 0.05, bottom, top, PIXELS_PER_TICK.y);
  const left = TITLE_WIDTH + LETTER_WIDTH * Math.max(3, ...y.ticks.map((tick) => titles.y.format(tick).length));
  const x = axis(points.map((point) => point[0]), 0, left, right, PIXELS_PER_TICK.x);

  const chart = svg("svg", { width, height: HEIGHT, role: "img", "aria-label": `${titles.y.title} by ${titles.x.title}` });
  const title = { class: "title", "text-anchor": "middle" };
  chart.append(
    svg("text", { ...title, x: (left + right) / 2, y: HEIGHT - 5 }, titles.x.title),
    svg("text", { ...title, transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)` }, titles.y.title),
  );
  for (const tick of y.ticks) {
    const level = y.pixel(tick);
    chart.append(
      svg("line", { x1: left, x2: right, y1: level, y2: level }),
      svg("text", { x: left - 6, y: level + 4, "text-anchor": "end" }, titles.y.format(tick)),
    );
  }
  for (const tick of x.ticks) {
    chart.append(svg("text", { x: x.pixel(tick), y: bottom + 17, "text-anchor": "middle" }, titles.x.format(tick)));
  }
  for (const { name, points, dots } of [...series].reverse()) {
    const pixels = points.map(([across, up]) => [x.pixel(across), y.pixel(up)]);
    chart.append(svg("polyline", { class: name, points: pixels.join(" ") }));
    if (dots || pixels.length === 1) {
      chart.append(...pixels.map(([cx, cy]) => svg("circle", { class: name, cx, cy, r: 3 })));
    }
  }
  return chart;
}

// `x` and `y` are {title, format}. Each series is {name, label, points: [[x, y], ...], dots}, and its name is its class.
export function drawChart(box, { x, y, series, empty }) {
  const content = JSON.stringify([box.clientWidth, series, empty]);
  if (drawn.get(box) === content) return;
  drawn.set(box, content);

  const shown = series.filter((each) => each.points.length);
  if (!shown.length) return box.replaceChildren(create("p", { className: "empty" }, empty));
  const labels = shown.map(({ name, label }) => create("span", { className: name }, label));
  box.replaceChildren(plot(box.clientWidth, { x, y }, shown), create("p", { className: "legend" }, ...labels));
}
