// The JSONL output of `writeAll`, with one line per prompt.
import { appendFileSync, createReadStream, existsSync, truncateSync } from "node:fs";
import { z } from "zod";
import { createVersionSchema, parseJson } from "../util/files.ts";
import { isTornLine, splitLines } from "../util/lines.ts";

const VERSION = 1;
const LINE_START = `{"version":${VERSION},"id":`;

/** `id` is a hash of the prompt, and `job` a hash of the model's name and the settings. */
const lineSchema = z.object({
  version: createVersionSchema(VERSION),
  id: z.string(),
  job: z.string(),
  jobSeed: z.int(),
  /** Absent in lines of release 0.1.0, and where the weights cannot be identified. */
  weightsId: z.string().optional(),
  rankWeightsId: z.string().optional(),
});
type DraftsLine = Omit<z.output<typeof lineSchema>, "version">;

export interface DraftsFile {
  lines: DraftsLine[];
  /** Creates the file, and removes a partial last line or terminates a complete one. Call it before `appendLine`. */
  prepareForAppend(): void;
}

export function appendLine(file: string, { id, ...rest }: DraftsLine & Record<string, unknown>): void {
  appendFileSync(file, `${JSON.stringify({ version: VERSION, id, ...rest })}\n`);
}

/** Does not modify the file. Throws if it is not a drafts file. */
export async function readDraftsFile(file: string): Promise<DraftsFile> {
  const lines: DraftsLine[] = [];
  let lineNumber = 0;
  function addLine(text: string): void {
    if (text.trim()) lines.push(parseJson(text, lineSchema, `${file}:${lineNumber}: not a line of drafts`));
  }

  let lastLine = "";
  let lastLineOffset = 0;
  let nextOffset = 0;
  // In Latin-1 a character is a byte, so offsets are exact even where the text is not valid UTF-8.
  for await (const bytes of existsSync(file) ? splitLines(createReadStream(file, "latin1")) : []) {
    addLine(lastLine);
    lastLine = new TextDecoder().decode(Buffer.from(bytes, "latin1"));
    lastLineOffset = nextOffset;
    nextOffset += bytes.length + 1;
    lineNumber++;
  }
  const lastLineStart = lastLine.replace(/\0+$/, "").slice(0, LINE_START.length);
  const isPartial = lastLine !== "" && LINE_START.startsWith(lastLineStart) && isTornLine(lastLine);
  if (!isPartial) addLine(lastLine);

  return {
    lines,
    prepareForAppend(): void {
      if (isPartial) truncateSync(file, lastLineOffset);
      else appendFileSync(file, lastLine ? "\n" : "");
    },
  };
}
