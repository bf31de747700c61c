// Parquet and xlsx decoders trust the sizes in a file, so they run in a child process with limits. A worker thread
// would not do: its heap limit excludes ArrayBuffers, and one oversized allocation aborts the whole process.
import { type ChildProcess, fork } from "node:child_process";
import { on } from "node:events";
import { totalmem } from "node:os";
import { text } from "node:stream/consumers";
import { setImmediate } from "node:timers/promises";
import { createInputError, FormatError, LimitError } from "../../util/errors.ts";
import { resolveEntryPoint } from "../../util/package.ts";
import type { ProgressEvent } from "../../util/progress.ts";
import type { Fields, FileOptions, FileRow } from "../records/rows.ts";

export interface DecodeRequest {
  file: string;
  options: Pick<FileOptions, "format" | "sheet" | "columns">;
}

/** An error has a `code` if it is an `InputError`. */
export type DecoderMessage =
  | { type: "rows"; rows: FileRow[] }
  | { type: "progress"; event: ProgressEvent }
  | { type: "error"; message: string; code?: string }
  | { type: "end" };

const ADVICE = {
  parquet: "it is damaged, or needs a smaller row_group_size",
  xlsx: "it is damaged, or has a value far outside its table; delete that cell, or save the table as CSV",
};

export async function* readInSubprocess(
  file: string,
  { signal, onProgress, format, sheet, columns }: FileOptions,
): AsyncGenerator<FileRow> {
  signal?.throwIfAborted();
  const child = fork(resolveEntryPoint(import.meta.dirname, "subprocess-main"), {
    // The watchdog enforces the memory limit, so V8's must not be reached first.
    execArgv: [`--max-old-space-size=${Math.ceil(totalmem() / 2 ** 20)}`],
    serialization: "advanced",
    stdio: ["ignore", "pipe", "ignore", "ipc"],
  });
  const exceededLimit = text(child.stdout as NodeJS.ReadableStream);
  // A send fails only if the child has exited, which is reported below.
  const send = (message: DecodeRequest | "next"): boolean => child.send(message, () => {});
  try {
    const messages = on(child, "message", { signal, close: ["close"] }) as AsyncIterable<[DecoderMessage]>;
    send({ file, options: { format, sheet, columns } });
    let previousRecord: Fields = {};
    for await (const [message] of messages) {
      if (message.type === "end") return;
      if (message.type === "error") {
        const { code } = message;
        throw code ? createInputError(code, message.message) : new Error(message.message);
      }
      if (message.type === "progress") {
        onProgress?.(message.event);
        continue;
      }
      send("next");
      // Lets the event loop receive further batches, and signals.
      await setImmediate();
      // A caller that abandons the generator must still be able to exit.
      setReferenced(child, false);
      for (const row of message.rows) {
        signal?.throwIfAborted();
        if ("record" in row) previousRecord = shareRepeatedStrings(row.record, previousRecord);
        yield row;
      }
      setReferenced(child, true);
    }
    const advice = ADVICE[format as keyof typeof ADVICE];
    const limitMessage = await exceededLimit;
    if (limitMessage) throw new LimitError(`${file}: ${limitMessage}; ${advice}`);
    const exitStatus = child.signalCode ?? `code ${child.exitCode}`;
    throw new FormatError(`${file}: the decoder exited with ${exitStatus}; ${advice}`);
  } finally {
    child.kill("SIGKILL");
  }
}

function setReferenced(child: ChildProcess, isReferenced: boolean): void {
  for (const handle of [child, child.channel, child.stdout]) {
    if (isReferenced) process.ref(handle);
    else process.unref(handle);
  }
}

/** Serialization copies a string for each row that has it, such as a data set's one system prompt. */
function shareRepeatedStrings(record: Fields, previousRecord: Fields): Fields {
  for (const name in record) if (record[name] === previousRecord[name]) record[name] = previousRecord[name];
  return record;
}
