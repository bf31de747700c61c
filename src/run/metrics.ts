import { appendFile } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import { parseJson, readOptionalText, replaceFile } from "../util/files.ts";
import { isTornLine } from "../util/lines.ts";
import { syncFile } from "./checkpoints.ts";
import { openEventFile } from "./tensorboard.ts";

export type Metrics = Record<string, number>;

const METRICS_FILE = "metrics.jsonl";
const rowSchema = z.object({ step: z.int() }).catchall(z.number());

/** One row for each step of a stage. Omits a torn last line, and lines in a block that a power failure zeroed. */
export async function readMetrics(stageDirectory: string): Promise<Metrics[]> {
  const file = join(stageDirectory, METRICS_FILE);
  const lines = ((await readOptionalText(file)) ?? "").split("\n");
  if (isTornLine(lines[lines.length - 1])) lines.pop();
  return lines.flatMap((line, index) =>
    line.includes("\0") ? [] : parseJson(line, rowSchema, `${file}:${index + 1}`),
  );
}

export interface MetricsLog {
  add(row: Metrics): Promise<void>;
  sync(): Promise<void>;
}

/** Drops the rows after `completedSteps`, which a resumed stage writes again. */
export async function openMetrics(stageDirectory: string, completedSteps: number): Promise<MetricsLog> {
  const file = join(stageDirectory, METRICS_FILE);
  const formatRow = (row: Metrics): string => `${JSON.stringify(row)}\n`;
  const completedRows = (await readMetrics(stageDirectory)).filter(({ step }) => step <= completedSteps);
  await replaceFile(file, completedRows.map(formatRow).join(""));
  const appendEvent = await openEventFile(stageDirectory, completedSteps + 1);
  return {
    async add({ step, ...metrics }) {
      await appendFile(file, formatRow({ step, ...metrics }));
      await appendEvent(step, metrics);
    },
    sync: () => syncFile(file),
  };
}

/** Omits metrics that are undefined or not finite, such as the mean of an empty list. */
export function omitNonFinite(metrics: Record<string, number | undefined>): Metrics {
  return Object.fromEntries(
    Object.entries(metrics).filter((entry): entry is [string, number] => Number.isFinite(entry[1])),
  );
}
