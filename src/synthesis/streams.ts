import { mkdir, open, rm } from "node:fs/promises";
import { dirname } from "node:path";
import { createSignalCombiner } from "../util/abort.ts";
import { commitOutput, type OutputOptions } from "./output-files.ts";

/** Yields results in the order of `items`, with at most `concurrency` pending. A failure aborts the other tasks. */
export async function* mapConcurrentOrdered<Item, T>(
  items: AsyncIterable<Item> | Iterable<Item>,
  concurrency: number,
  task: (item: Item, signal: AbortSignal) => Promise<T>,
  signal?: AbortSignal,
): AsyncGenerator<T> {
  const controller = new AbortController();
  const taskSignal = createSignalCombiner(controller.signal)(signal);
  const pending: Promise<T>[] = [];
  try {
    for await (const item of items) {
      taskSignal.throwIfAborted();
      const result = task(item, taskSignal);
      result.catch((error) => controller.abort(error));
      if (pending.push(result) >= concurrency) yield await (pending.shift() as Promise<T>);
    }
    for (const result of pending) yield await result;
  } finally {
    controller.abort();
    await Promise.allSettled(pending);
  }
}

/** Calls `produceRows` with a function that appends a row. `file` is replaced only after `produceRows` succeeds. */
export async function writeRows(
  file: string,
  options: OutputOptions,
  produceRows: (writeRow: (row: object) => Promise<void>) => Promise<void>,
): Promise<void> {
  const partialPath = `${file}.partial`;
  await mkdir(dirname(file), { recursive: true });
  await using cleanup = new AsyncDisposableStack();
  await using handle = await open(partialPath, "w");
  cleanup.defer(() => rm(partialPath, { force: true }));
  await produceRows((row) => handle.appendFile(`${JSON.stringify(row)}\n`));
  await handle.sync();
  await handle.close();
  await commitOutput(partialPath, file, options);
}
