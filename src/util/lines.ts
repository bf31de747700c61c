/** The lines of a stream of text. Unlike `node:readline`, only "\n" ends one: JSON may hold a raw U+2028. */
export async function* splitLines(chunks: AsyncIterable<string>): AsyncGenerator<string> {
  let remainder = "";
  for await (const chunk of chunks) {
    const lines = chunk.split("\n");
    lines[0] = remainder + lines[0];
    remainder = lines.pop() ?? "";
    yield* lines;
  }
  yield remainder;
}

/**
 * Whether `text`, which follows the last newline of a JSONL file, is what an interrupted append leaves: an incomplete
 * prefix of a JSON value, or the NUL bytes of blocks that a power failure left unwritten. A complete value is not torn,
 * and neither is an edit with a syntax error before its end.
 */
export function isTornLine(text: string): boolean {
  const prefix = text.replace(/\0+$/, "");
  try {
    JSON.parse(prefix);
    return false;
  } catch (error) {
    const { message } = error as SyntaxError;
    return message.includes("end of JSON input") || message.includes(`at position ${prefix.length} `);
  }
}
