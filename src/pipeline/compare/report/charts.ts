// Charts as inline SVG. A series' index selects its colour.

import type { Estimate } from "../../../metrics/statistics.ts";
import { findMax, mean, range, splitIntoChunks } from "../../../util/numbers.ts";
import { type Content, type Html, html } from "./html.ts";

const WIDTH = 340;
const HEIGHT = 230;
/** The edges of the plot area. */
const PLOT = { left: 56, right: WIDTH - 18, top: 10, bottom: HEIGHT - 40 };
const MAX_POINT_COUNT = 200;
const COLOUR_COUNT = 8;

export const getColourClass = (series: number): string => `c${series % COLOUR_COUNT}`;

interface Axis {
  label: string;
  ticks: number[];
  toPixel(value: number): number;
}

/** An axis with round bounds that contain `values`, mapped to the pixel range `startPixel` to `endPixel`. */
function createAxis(label: string, values: readonly number[], startPixel: number, endPixel: number): Axis {
  const min = values.reduce((a, b) => Math.min(a, b));
  const max = findMax(values);
  const margin = max - min > 1e-9 ? 0 : Math.abs(max) / 10 || 1;
  const approximateStep = (max - min + 2 * margin) / 5;
  const power = 10 ** Math.floor(Math.log10(approximateStep));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= approximateStep) ?? 10);
  const first = Math.floor((min - margin) / step);
  const last = Math.ceil((max + margin) / step);
  return {
    label,
    ticks: range(last - first + 1, first).map((i) => Number((i * step).toPrecision(10))),
    toPixel: (value) =>
      Number((startPixel + ((value / step - first) * (endPixel - startPixel)) / (last - first)).toFixed(1)),
  };
}

function renderChart(title: string, x: Axis, y: Axis, marks: Content): Html {
  const rows = y.ticks.map(
    (tick) => html`<path class="grid" d="M${PLOT.left} ${y.toPixel(tick)}H${PLOT.right}"/>
<text x="${PLOT.left - 7}" y="${y.toPixel(tick) + 4}" text-anchor="end">${tick}</text>`,
  );
  const columns = x.ticks.map((tick) => html`<text x="${x.toPixel(tick)}" y="${PLOT.bottom + 16}">${tick}</text>`);
  return html`<figure><figcaption>${title}</figcaption>
<svg viewBox="0 0 ${WIDTH} ${HEIGHT}" role="img" aria-label="${title}" text-anchor="middle">${rows}${columns}
<text x="${(PLOT.left + PLOT.right) / 2}" y="${HEIGHT - 5}">${x.label}</text>
<text transform="translate(11 ${(PLOT.top + PLOT.bottom) / 2}) rotate(-90)">${y.label}</text>${marks}</svg></figure>`;
}

export interface Point {
  series: number;
  name: string;
  x: Estimate;
  y: Estimate;
}

/** Points with their intervals. */
export function renderScatterPlot(title: string, labels: readonly [string, string], points: readonly Point[]): Html {
  const getBounds = (axis: "x" | "y"): number[] => points.flatMap((point) => Object.values(point[axis]));
  const x = createAxis(labels[0], getBounds("x"), PLOT.left, PLOT.right);
  const y = createAxis(labels[1], getBounds("y"), PLOT.bottom, PLOT.top);
  const marks = points.map((point) => {
    const cx = x.toPixel(point.x.value);
    const cy = y.toPixel(point.y.value);
    const bars = `M${x.toPixel(point.x.low)} ${cy}H${x.toPixel(point.x.high)}M${cx} ${y.toPixel(point.y.low)}V${y.toPixel(point.y.high)}`;
    return html`<g class="${getColourClass(point.series)}"><title>${point.name}</title>
<path class="bar" d="${bars}"/><circle cx="${cx}" cy="${cy}" r="5"/></g>`;
  });
  return renderChart(title, x, y, marks);
}

export interface Curve {
  series: number;
  name: string;
  /** Step and value. */
  points: (readonly [number, number])[];
}

/** A long curve is downsampled to the means of equal-length windows. */
export function renderLineChart(title: string, curves: readonly Curve[]): Html {
  const downsampled = curves.map(({ points }) =>
    splitIntoChunks(points, Math.ceil(points.length / MAX_POINT_COUNT)).map((bucket) =>
      [0, 1].map((i) => mean(bucket.map((point) => point[i]))),
    ),
  );
  const steps = downsampled.flat().map(([step]) => step);
  const values = downsampled.flat().map(([, value]) => value);
  const x = createAxis("Step", steps, PLOT.left, PLOT.right);
  const y = createAxis("", values, PLOT.bottom, PLOT.top);
  const marks = curves.map(({ series, name }, i) => {
    // The closing h0 draws a curve of one point as a dot.
    const path = `M${downsampled[i].map(([step, value]) => `${x.toPixel(step)} ${y.toPixel(value)}`).join("L")}h0`;
    return html`<path class="line ${getColourClass(series)}" d="${path}"><title>${name}</title></path>`;
  });
  return renderChart(title, x, y, marks);
}
