// One metric over the steps, with a line for each run.
import type { VNode } from "preact";
import { useEffect, useLayoutEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import type { Curves } from "../protocol.ts";

export interface Line {
  name: string;
  hue: number;
  curves: Curves;
}

interface ChartProps {
  title: string;
  metric: string;
  lines: readonly Line[];
  onStep?(step: number): void;
}

const HEIGHT = 170;
// A canvas does not follow the CSS theme, so these colours are legible in both light and dark mode.
const COLOURS = ["#2a9d8f", "#d9803a", "#6c83e0", "#cf5f8f", "#8a9a2e", "#9a6fd0", "#3a9bc7", "#cc5a50"];
const AXIS = { stroke: "#85857f", font: "11px system-ui", grid: { stroke: "#8882", width: 1 }, ticks: { show: false } };
const STEP_INCREMENTS = [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((power) => [power, 2 * power, 5 * power]);

export const getColour = (hue: number): string => COLOURS[hue % COLOURS.length];
const formatValue = (value?: number | null): string =>
  typeof value === "number" ? `${Number(value.toPrecision(3))}` : "–";
const findLastNumber = (values: ArrayLike<number | null | undefined>): number | null | undefined =>
  Array.from(values).findLast((value) => typeof value === "number");

export function Chart({ title, metric, lines, onStep }: ChartProps): VNode {
  const containerRef = useRef<HTMLDivElement>(null);
  const plotRef = useRef<uPlot | undefined>(undefined);
  const onStepRef = useRef(onStep);
  onStepRef.current = onStep;

  useLayoutEffect(() => {
    const element = containerRef.current as HTMLDivElement;
    const series = lines.map(
      ({ name, hue }): uPlot.Series => ({
        label: name,
        stroke: getColour(hue),
        width: 1.5,
        spanGaps: true,
        // Without a cursor, the legend shows each run's latest value.
        value: (chart, value, line, cursorIndex) =>
          formatValue(cursorIndex === null ? findLastNumber(chart.data[line]) : value),
      }),
    );
    const options: uPlot.Options = {
      width: element.clientWidth,
      height: HEIGHT,
      scales: { x: { time: false } },
      axes: [
        { ...AXIS, size: 24, incrs: STEP_INCREMENTS },
        { ...AXIS, size: 52, values: (_, ticks) => ticks.map((tick) => `${Number(tick.toPrecision(5))}`) },
      ],
      series: [{ label: "step", value: (_, step) => step ?? "latest" }, ...series],
      cursor: { y: false, sync: { key: "steps" } },
    };
    const chart = new uPlot(options, [[], ...lines.map(() => [])], element);
    chart.over.addEventListener(
      "click",
      () => typeof chart.cursor.idx === "number" && onStepRef.current?.(chart.data[0][chart.cursor.idx]),
    );
    const resizeObserver = new ResizeObserver(() => chart.setSize({ width: element.clientWidth, height: HEIGHT }));
    resizeObserver.observe(element);
    plotRef.current = chart;
    return () => {
      resizeObserver.disconnect();
      chart.destroy();
    };
  }, [lines.map(({ name, hue }) => `${name}/${hue}`).join()]);

  useEffect(() => {
    const chart = plotRef.current as uPlot;
    const [steps] = chart.data;
    const { min, max } = chart.scales.x;
    const zoom = steps.length > 1 &&
      min !== undefined &&
      max !== undefined &&
      max - min < steps[steps.length - 1] - steps[0] && { min, max };
    chart.setData(uPlot.join(lines.map(({ curves }) => [curves.step as number[], curves[metric]])));
    if (zoom) chart.setScale("x", zoom);
  }, [lines, metric]);

  const endpoints = lines.map(({ name, curves: { [metric]: values } }) => ({
    name,
    first: formatValue(values.find((value) => value !== null)),
    last: formatValue(findLastNumber(values)),
  }));
  const hasValues = lines.some(({ curves }) => findLastNumber(curves[metric]) !== undefined);
  const description = endpoints.map(({ name, first, last }) => `${name} went from ${first} to ${last}`).join("; ");
  return (
    <figure class="chart">
      <figcaption>
        {title}
        {hasValues ? <b>{endpoints[0].last}</b> : <span class="hint">This run has none</span>}
      </figcaption>
      <div ref={containerRef} role="img" aria-label={`${title}: ${description}`} />
    </figure>
  );
}
