// Formats with one text per line.
import { existsSync } from "node:fs";
import { FormatError, NotFoundError } from "../../util/errors.ts";
import { type FileOptions, type FileRow, isNonEmpty, type RecordRow } from "../records/rows.ts";
import { findDialect, readTable } from "./csv.ts";
import { openText, streamLines } from "./text.ts";

/** One prompt per line, unless the file has a header: Excel saves tab-separated tables as .txt. */
export async function* readTxt(file: string, options: FileOptions): AsyncGenerator<FileRow> {
  const text = await openText(file, options);
  const dialect = findDialect(text.head, ["\t"], options);
  const header = dialect?.header;
  if (dialect && header?.hasKnownColumn && (header.width > 1 || header.index === 0)) {
    return yield* readTable(file, text, dialect, options);
  }
  for await (const { line, text: prompt } of streamLines(file, text)) {
    if (isNonEmpty(prompt)) yield { file, line, record: { prompt } };
  }
}

/** WritingPrompts as first published: the story for each line of X.wp_source is on that line of X.wp_target. */
export async function* readLinePairs(file: string, options: FileOptions): AsyncGenerator<RecordRow> {
  const target = file.replace(/wp_source(?=(\.gz)?$)/i, "wp_target");
  if (target === file || !existsSync(target))
    throw new NotFoundError(`${file}: no matching .wp_target file in the same directory`);
  const createMismatchError = (): Error =>
    new FormatError(`${file} and ${target} do not have the same number of lines`);
  await using stories = streamLines(target, await openText(target, options));
  for await (const { line, text: prompt } of streamLines(file, await openText(file, options))) {
    const story = (await stories.next()).value?.text;
    if (story === undefined && isNonEmpty(prompt)) throw createMismatchError();
    if (isNonEmpty(prompt) || isNonEmpty(story)) yield { file, line, record: { prompt, story } };
  }
  for await (const { text } of stories) if (isNonEmpty(text)) throw createMismatchError();
}
