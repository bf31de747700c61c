// The cache shared with Python's huggingface_hub. Each repository has a directory, such as models--owner--name, with
//   refs/<revision>             the commit that a branch or tag last resolved to
//   trees/<commit>.json         every file of the commit, downloaded or not
//   blobs/<hash>                file contents
//   snapshots/<commit>/<path>   links to the blobs
import { existsSync } from "node:fs";
import { readdir, stat } from "node:fs/promises";
import { join, sep } from "node:path";
import { z } from "zod";
import { readJson, readOptionalText, replaceFile } from "../../util/files.ts";
import { entrySchema, type HubEntry, type HubRepo, pathSchema, sha1Schema } from "./client.ts";
import { getHubCacheDirectory } from "./settings.ts";

const treeSchema = z.object({ format_version: z.literal(1), files: z.record(pathSchema, entrySchema) });

function getRepoDirectoryName({ type, id }: HubRepo): string {
  return `${type}s--${id.replace("/", "--")}`;
}

export function getCachePath(repo: HubRepo, ...parts: string[]): string {
  return join(getHubCacheDirectory(), getRepoDirectoryName(repo), ...parts);
}

/** Our lock is a directory, so it cannot have the name of huggingface_hub's lock, which is a file. */
export function getLockPath(repo: HubRepo, hash: string): string {
  return join(getHubCacheDirectory(), ".locks", getRepoDirectoryName(repo), `${hash}.dpwriter.lock`);
}

/** The commit that `repo.revision` is, or resolved to when it was last used. */
export async function readCommit(repo: Required<HubRepo>): Promise<string | undefined> {
  const commit = (await readOptionalText(getCachePath(repo, "refs", repo.revision))) ?? repo.revision;
  return sha1Schema.safeParse(commit.trim()).data;
}

export async function writeCommit(repo: Required<HubRepo>, commit: string): Promise<void> {
  if ((await readCommit(repo)) !== commit) await replaceFile(getCachePath(repo, "refs", repo.revision), commit);
}

/** A listing that is damaged or of another version counts as absent, and is fetched again. */
export function readTree(repo: HubRepo, commit: string): Promise<Map<string, HubEntry> | undefined> {
  return readJson(getCachePath(repo, "trees", `${commit}.json`), treeSchema).then(
    ({ files }) => new Map(Object.entries(files)),
    () => undefined,
  );
}

export function writeTree(repo: HubRepo, commit: string, tree: Map<string, HubEntry>): Promise<void> {
  const json = JSON.stringify({ format_version: 1, files: Object.fromEntries(tree) });
  return replaceFile(getCachePath(repo, "trees", `${commit}.json`), json);
}

/** Lists the files of a snapshot that another program downloaded without writing trees/<commit>.json. */
export async function scanSnapshot(directory: string): Promise<Map<string, { size: number }>> {
  const files = new Map<string, { size: number }>();
  for (const name of existsSync(directory) ? await readdir(directory, { recursive: true }) : []) {
    const stats = await stat(join(directory, name)).catch(() => undefined);
    if (stats?.isFile()) files.set(name.replaceAll(sep, "/"), { size: stats.size });
  }
  return files;
}
