// The rule for every output: a command replaces a file only if it wrote that file, from the same source, and the file
// has not been edited since. Each output stores its own `Provenance`.
import { existsSync } from "node:fs";
import { rename } from "node:fs/promises";
import { format, parse } from "node:path";
import { computeChecksum } from "./checksums.ts";
import { readOptionalText } from "./files.ts";
import type { JobOptions } from "./progress.ts";

export interface Provenance {
  /** From `computeSourceIds`. Two outputs have the same source if they share an id. */
  sourceIds: readonly string[];
  /** Of the content as it was written. */
  checksum: string;
}

/** Why a file may not be replaced, as the predicate of a sentence about it. */
export const CONFLICTS = {
  unrecorded: "has no record of the command that wrote it",
  otherSource: "was written from another source",
  edited: "was edited after it was written",
} as const;
export type Conflict = keyof typeof CONFLICTS;

/** Hashed, so that an output can be published without revealing the paths that it was made from. */
export function computeSourceIds(sources: readonly unknown[]): string[] {
  return sources.map((source) => computeChecksum(JSON.stringify(source)));
}

/** `actual` has the checksum of the existing file, and the source from which it is about to be replaced. */
export function findConflict(recorded: Provenance | undefined, actual: Provenance): Conflict | undefined {
  if (!recorded) return "unrecorded";
  if (!recorded.sourceIds.some((id) => actual.sourceIds.includes(id))) return "otherSource";
  return recorded.checksum === actual.checksum ? undefined : "edited";
}

/** `NAME`, `NAME-2`, `NAME-3` and so on, each followed by `extension`. */
function* generateNumberedPaths(stem: string, extension: string): Generator<string, never> {
  for (let number = 1; ; number++) yield `${stem}${number > 1 ? `-${number}` : ""}${extension}`;
}

export function findUnusedPath(stem: string, extension = ""): string {
  const paths = generateNumberedPaths(stem, extension);
  for (;;) {
    const path = paths.next().value;
    if (!existsSync(path)) return path;
  }
}

/** The first numbered path that is unused or `isReplaceable`, so that default names never collide. */
export async function chooseDefaultPath(
  stem: string,
  extension: string,
  isReplaceable: (path: string) => Promise<boolean>,
): Promise<string> {
  const paths = generateNumberedPaths(stem, extension);
  for (;;) {
    const path = paths.next().value;
    if (!existsSync(path) || (await isReplaceable(path))) return path;
  }
}

/** Frees `path`, inside a run, of a file that may be release 0.1.0's own, since that recorded no provenance. */
export async function backUpUnrecordedFile(path: string, { onProgress }: JobOptions): Promise<void> {
  const { dir, name, ext } = parse(path);
  const backupPath = findUnusedPath(format({ dir, name: `${name}.earlier` }), ext);
  await rename(path, backupPath);
  onProgress?.({ type: "warning", message: `${path} ${CONFLICTS.unrecorded}, so it was moved to ${backupPath}` });
}

const PROVENANCE_COMMENT = /^.*dpwriter source=(\w+) checksum=(\w+).*\n?/m;

/** For a single text file: appends its provenance as a comment, which `formatComment` puts in the file's syntax. */
export function appendProvenance(text: string, sourceId: string, formatComment: (text: string) => string): string {
  const content = `${text.trimEnd()}\n`;
  return `${content}${formatComment(`dpwriter source=${sourceId} checksum=${computeChecksum(content)}`)}\n`;
}

/** `findConflict` for a file that has its provenance in a comment. A missing or empty file is no conflict. */
export async function findTextConflict(path: string, sourceId: string): Promise<Conflict | undefined> {
  const text = await readOptionalText(path);
  if (!text) return undefined;
  const match = text.match(PROVENANCE_COMMENT) ?? undefined;
  return findConflict(match && { sourceIds: [match[1]], checksum: match[2] }, {
    sourceIds: [sourceId],
    checksum: computeChecksum(text.replace(PROVENANCE_COMMENT, "")),
  });
}
