import { isAscii } from "node:buffer";
import chardet from "chardet";
import iconv, { type Encoding } from "iconv-lite";
import { FormatError, LimitError, SettingError } from "../../util/errors.ts";
import type { FileOptions } from "../records/rows.ts";
import { normalizeNewlines } from "../records/values.ts";
import { streamBytes } from "./bytes.ts";

export const MAX_ROW_CHARACTERS = 100e6;
const HEAD_CHARACTERS = 2 ** 16;

export interface TextStream {
  /** A prefix that is long enough to detect the file's structure. */
  head: string;
  /** The full text, including `head`, with line endings normalized to "\n". */
  chunks: AsyncIterable<string>;
}

export async function openText(file: string, options: FileOptions): Promise<TextStream> {
  let head = "";
  // Browsers, too, read ISO-8859-1 as its superset, which adds curly quotes and dashes.
  const encoding =
    options.encoding ??
    `${chardet.detect(await readEncodingSample(file, options))}`.replace(/^ISO-8859-1$/, "windows-1252");
  if (!iconv.encodingExists(encoding)) {
    throw new SettingError(`${file}: unknown encoding "${encoding}"; set encoding to one such as utf-8 or gb18030`);
  }
  for await (const chunk of decodeFile(file, encoding, options)) {
    head += chunk;
    if (head.length >= HEAD_CHARACTERS) break;
  }
  if (/\0[^\0]{0,3}\0/.test(head.slice(0, 100))) {
    throw new FormatError(`${file}: not ${encoding} text; check the file's extension, or set format or encoding`);
  }
  if (!options.encoding && !/^(UTF|ASCII)/.test(encoding)) {
    const message = `${file}: read as ${encoding}, which is a guess; set encoding if its letters look wrong`;
    options.onProgress?.({ type: "warning", message });
  }
  return { head, chunks: decodeFile(file, encoding, options) };
}

/** Returns the first non-ASCII passages, repeated: chardet uses frequencies, and would miss a single "é". */
async function readEncodingSample(file: string, { signal }: FileOptions): Promise<Buffer> {
  for await (const bytes of streamBytes(file, { signal })) {
    if (isAscii(bytes) && !bytes.includes(0)) continue;
    const passages = bytes.toString("latin1").match(/[\t-~]{0,30}[^\t-~]+[\t-~]{0,30}/g) ?? [];
    // The chunk may end within a character.
    if (passages.length > 1 && !isAscii(bytes.subarray(-1))) passages.pop();
    return Buffer.alloc(8192, passages.join(""), "latin1");
  }
  return Buffer.alloc(0);
}

async function* decodeFile(file: string, encoding: string, options: FileOptions): AsyncGenerator<string> {
  const decoder = iconv.getDecoder(encoding as Encoding);
  let isAfterCarriageReturn = false;
  for await (const bytes of streamBytes(file, options)) {
    const text = decoder.write(bytes);
    const rest: string = isAfterCarriageReturn && text.startsWith("\n") ? text.slice(1) : text;
    if (text) isAfterCarriageReturn = text.endsWith("\r");
    yield normalizeNewlines(rest);
  }
  yield decoder.end() ?? "";
}

export function checkRowSize(text: string, file: string, line: number): void {
  if (text.length <= MAX_ROW_CHARACTERS) return;
  throw new LimitError(`${file}:${line}: this row is over the limit of ${MAX_ROW_CHARACTERS / 1e6} million characters`);
}

/** Yields every line with its 1-based number. */
export async function* streamLines(
  file: string,
  { chunks }: TextStream,
): AsyncGenerator<{ line: number; text: string }> {
  let line = 1;
  let rest = "";
  for await (const chunk of chunks) {
    const texts = chunk.split("\n");
    texts[0] = rest + texts[0];
    checkRowSize(texts[0], file, line);
    rest = texts.pop() ?? "";
    for (const text of texts) yield { line: line++, text };
  }
  if (rest) yield { line, text: rest };
}
