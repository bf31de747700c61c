// Accepted replies in an append-only JSONL file. Only their byte offsets are held in memory.
import { appendFileSync, closeSync, createReadStream, fstatSync, mkdirSync, openSync, readSync } from "node:fs";
import { dirname } from "node:path";
import { z } from "zod";
import { computeChecksum } from "../util/checksums.ts";
import { FormatError, getErrorMessage, InputError } from "../util/errors.ts";
import { splitLines } from "../util/lines.ts";

const FORMAT = "dpwriter-replies";
const HEADER = JSON.stringify({ format: FORMAT, version: 1 });
const KEY_PATTERN = /^\{"key":"(\w+)"/;

const replySchema = z.object({ text: z.string(), stop: z.enum(["stop", "length"]) });
export type ChatReply = z.infer<typeof replySchema>;

/** Release 0.1.0 stored no checksum. */
const entrySchema = replySchema.extend({ checksum: z.string().optional() });

function computeEntryChecksum(key: string, { text, stop }: ChatReply): string {
  return computeChecksum(JSON.stringify([key, text, stop]));
}

export interface ResponseCache {
  get(key: string): ChatReply | undefined;
  /** The reply is in the file when this returns. */
  put(key: string, reply: ChatReply): void;
  close(): void;
}

interface ByteRange {
  start: number;
  length: number;
}

/** Creates `file` if it does not exist. Keys are hashes. Several models and processes may share one file. */
export async function openResponseCache(file: string): Promise<ResponseCache> {
  const descriptor = openCacheFile(file);
  const ranges = await buildIndex(file);

  return {
    get(key: string): ChatReply | undefined {
      const range = ranges.get(key);
      if (!range) return undefined;
      const line = readRange(descriptor, range);
      try {
        const { checksum, ...reply } = entrySchema.parse(JSON.parse(line));
        const isIntact = checksum === undefined || checksum === computeEntryChecksum(key, reply);
        return isIntact && line.match(KEY_PATTERN)?.[1] === key ? reply : undefined;
      } catch {
        return undefined; // A partial write, after a kill or a full disk, is a cache miss.
      }
    },
    put(key: string, { text, stop }: ChatReply): void {
      // The leading newline separates this record from a partially written one.
      const checksum = computeEntryChecksum(key, { text, stop });
      const record = Buffer.from(`\n${JSON.stringify({ key, text, stop, checksum })}`);
      try {
        ranges.set(key, { start: fstatSync(descriptor).size + 1, length: record.length - 1 });
        appendFileSync(descriptor, record);
      } catch (cause) {
        throw new Error(`${file}: a reply could not be saved: ${getErrorMessage(cause)}`, { cause });
      }
    },
    close: () => closeSync(descriptor),
  };
}

function openCacheFile(file: string): number {
  let descriptor: number;
  try {
    mkdirSync(dirname(file), { recursive: true });
    descriptor = openSync(file, "a+");
    if (fstatSync(descriptor).size === 0) appendFileSync(descriptor, HEADER);
  } catch (cause) {
    throw new InputError(`${file}: ${getErrorMessage(cause)}`, { cause });
  }
  const header = readRange(descriptor, { start: 0, length: HEADER.length });
  if (header === HEADER) return descriptor;
  closeSync(descriptor);
  const problem = header.includes(FORMAT)
    ? "a response cache from another version of dpwriter"
    : "not a response cache";
  throw new FormatError(`${file}: ${problem}. Move the file, or use another path`);
}

/** If a key occurs twice, the later record is used. */
async function buildIndex(file: string): Promise<Map<string, ByteRange>> {
  const ranges = new Map<string, ByteRange>();
  let start = 0;
  // In Latin-1 a character is a byte.
  for await (const line of splitLines(createReadStream(file, "latin1"))) {
    const key = line.match(KEY_PATTERN)?.[1];
    // Copy the key, because a V8 substring retains its parent string.
    if (key) ranges.set(Buffer.from(key).toString(), { start, length: line.length });
    start += line.length + 1;
  }
  return ranges;
}

function readRange(descriptor: number, { start, length }: ByteRange): string {
  const bytes = Buffer.alloc(length);
  return bytes.toString("utf8", 0, readSync(descriptor, bytes, 0, length, start));
}
