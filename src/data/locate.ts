// Resolves a source's path to local files.
import { existsSync } from "node:fs";
import { readdir, stat } from "node:fs/promises";
import { dirname, join, sep } from "node:path";
import { NotFoundError, UnsupportedError } from "../util/errors.ts";
import { readOptionalText, resolveUserPath } from "../util/files.ts";
import type { JobOptions } from "../util/progress.ts";
import { detectFormat } from "./formats/index.ts";
import type { DataSource } from "./records/source.ts";
import { CARD_FILE, chooseFiles } from "./splits.ts";

export async function locateFiles(source: DataSource, options: JobOptions): Promise<string[]> {
  const path = source.path.startsWith("~") ? resolveUserPath(source.path) : source.path;
  const stats = await stat(path).catch(() => undefined);
  if (stats?.isFile()) return [path];
  if (stats?.isDirectory()) {
    const paths = (await readdir(path, { recursive: true })).map((name) => name.replaceAll(sep, "/"));
    const directories = new Set(paths.map((name) => dirname(name)));
    const files = paths.filter((name) => !directories.has(name));
    const selectedPaths = await chooseFiles(files, await readOptionalText(join(path, CARD_FILE)), source, options);
    return selectedPaths.map((name) => join(path, name));
  }
  if (stats) throw new UnsupportedError(`${path}: a pipe or device cannot be read; save the rows to a file`);

  // A mistyped file name is not sent to the hub.
  const [, id, revision] = path.match(/^(\w[\w.-]*\/\w[\w.-]*)(?:@(.+))?$/) ?? [];
  if (!id || detectFormat(id) || existsSync(dirname(id))) throw new NotFoundError(`${path}: no such file or directory`);
  return downloadDataSet(id, revision, source, options);
}

/** Downloads only the files that will be read. */
async function downloadDataSet(
  id: string,
  revision: string | undefined,
  source: DataSource,
  options: JobOptions,
): Promise<string[]> {
  const { downloadHubFiles, listHubFiles } = await import("../model/hub/resolve.ts");
  const { commit, files } = await listHubFiles({ type: "dataset", id, revision }, options);
  const downloadFiles = (names: string[]): Promise<string> =>
    downloadHubFiles({ type: "dataset", id, revision: commit }, names, options);
  const paths = files.map(({ path }) => path);
  const card = paths.includes(CARD_FILE)
    ? await readOptionalText(join(await downloadFiles([CARD_FILE]), CARD_FILE))
    : "";
  const selectedPaths = await chooseFiles(paths, card, source, options);
  const requiredPaths = new Set(selectedPaths.flatMap((path) => [path, path.replace(".wp_source", ".wp_target")]));
  const directory = await downloadFiles(paths.filter((path) => requiredPaths.has(path)));
  return selectedPaths.map((path) => join(directory, path));
}
