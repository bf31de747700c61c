// Selects the rows to annotate: a sample of each source, without duplicates and evaluation prompts.
import { dedupeRows } from "../data/dedupe/dedupe.ts";
import { type ExampleRow, type ReadOptions, type SkippedRow, streamRows } from "../data/read.ts";
import { createRandom } from "../util/random.ts";
import type { DataSettings, MixedSource } from "./settings.ts";

type Row = ExampleRow | SkippedRow;

export interface MixSettings extends Pick<DataSettings, "sources" | "dedupe" | "exclude"> {
  seed: number;
}

/** Yields a `SkippedRow` for each unusable row. Rows outside the sample are omitted. */
export function mixRows(settings: MixSettings, options: ReadOptions): AsyncIterable<Row> {
  const { sources = [], dedupe, exclude = [], seed } = settings;
  async function* streamSampledRows(): AsyncGenerator<Row> {
    for (const source of sources) yield* sampleSource(source, seed, options);
  }
  async function* streamExcludedRows(): AsyncGenerator<Row> {
    for (const source of exclude) yield* streamRows(source, { ...options, need: "prompt" });
  }
  return dedupeRows(streamSampledRows(), { ...dedupe, exclude: streamExcludedRows(), signal: options.signal });
}

/**
 * Bottom-k sampling: each row's random priority is seeded by its text, and the lowest are kept. So a larger sample
 * contains every smaller one, and the order of the file does not matter. At most `2 * sample` rows are in memory.
 */
async function* sampleSource(mixedSource: MixedSource, seed: number, options: ReadOptions): AsyncGenerator<Row> {
  const { sample, ...source } = mixedSource;
  const rowsByPriority = new Map<number, ExampleRow>();
  function keepLowest(): void {
    for (const priority of [...rowsByPriority.keys()].sort((a, b) => a - b).slice(sample))
      rowsByPriority.delete(priority);
  }
  for await (const row of streamRows(source, options)) {
    if ("reason" in row) yield row;
    else if (!row.example.answer) yield { file: row.file, line: row.line, reason: "no answer" };
    else if (sample === undefined) yield row;
    else {
      rowsByPriority.getOrInsert(createRandom(seed, "sample", JSON.stringify(row.example))(), row);
      if (rowsByPriority.size >= 2 * sample) keepLowest();
    }
  }
  keepLowest();
  if (sample !== undefined && rowsByPriority.size < sample) {
    const message = `${source.path} has ${rowsByPriority.size} distinct rows, fewer than sample=${sample}`;
    options.onProgress?.({ type: "warning", message });
  }
  yield* rowsByPriority.values();
}
