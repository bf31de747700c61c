import { existsSync } from "node:fs";
import { mkdir, stat } from "node:fs/promises";
import { join } from "node:path";
import { getErrorMessage, NotFoundError, SettingError } from "../../util/errors.ts";
import { resolveUserPath } from "../../util/files.ts";
import type { JobOptions } from "../../util/progress.ts";
import { runWithRetries } from "../../util/retry.ts";
import { validate } from "../../util/validation.ts";
import { PEFT_CONFIG, PEFT_WEIGHTS } from "../config/adapter-config.ts";
import { EXPORT_FILE } from "../config/export-record.ts";
import { readModelConfig } from "../config/model-config.ts";
import { findWeightsFile, MODEL_WEIGHTS_FILE, readShardNames, SHARD_INDEX_FILE } from "../safetensors/tensors.ts";
import { getCachePath, readCommit, readTree, scanSnapshot, writeCommit, writeTree } from "./cache.ts";
import { fetchCommit, fetchTree, type HubEntry, type HubRepo, pathSchema } from "./client.ts";
import { downloadFile } from "./download.ts";
import { isHubOffline } from "./settings.ts";

export type { HubRepo };

/** The files that are read in addition to the weights. The last four are sentence-transformers'. */
const CONFIG_FILES = [
  "config.json",
  "generation_config.json",
  "tokenizer.json",
  "tokenizer_config.json",
  "special_tokens_map.json",
  "chat_template.jinja",
  PEFT_CONFIG,
  EXPORT_FILE,
  "modules.json",
  "config_sentence_transformers.json",
  "sentence_bert_config.json",
  "1_Pooling/config.json",
];

const HUB_ID = /^\w[\w.-]*(\/\w[\w.-]*)?$/;

/** The timeout for resolving a revision to a commit when a cached commit is available. */
const REVISION_TIMEOUT_MS = 10_000;

/** A repository at one commit. */
interface Snapshot {
  repo: Required<HubRepo>;
  commit: string;
  directory: string;
  /** Entries without hashes were found in `directory`, so they need no download. */
  files: Map<string, HubEntry | { size: number }>;
}

export interface ResolvedModel {
  directory: string;
  /** An absolute path or `id@commit`, which resolves to the same files from any working directory, offline too. */
  pinnedName: string;
}

export interface ResolveOptions extends JobOptions {
  /** Throws to reject the model in `directory`, before its weights are downloaded. */
  check?: (directory: string) => Promise<unknown>;
  withWeights?: boolean;
}

/** Resolves `model`, a path or a hub id with an optional "@revision", to a directory, and downloads missing files. */
export async function resolveModel(model: string, options: ResolveOptions = {}): Promise<ResolvedModel> {
  const { check = readModelConfig, withWeights = true, signal } = options;
  if (model.trim() === "") throw new SettingError("The model's name is empty: give a directory or a hub id");
  const path = resolveUserPath(model);
  const stats = await stat(path).catch(() => undefined);
  if (stats?.isFile())
    throw new SettingError(`${path} is a file: give the directory that holds the model's config.json`);
  if (stats) {
    await check(path);
    return { directory: path, pinnedName: path };
  }

  const [id, revision] = model.split(/@(.*)/);
  if (!HUB_ID.test(id))
    throw new NotFoundError(`${path}: no such directory, and "${model}" is not a hub id (owner/name)`);
  // A mistyped run must not be looked up on the hub, where anyone could own the name.
  if (id.startsWith("runs/")) throw new NotFoundError(`${path}: no such run`);
  return runAbortable(signal, async (): Promise<ResolvedModel> => {
    const snapshot = await openSnapshot({ type: "model", id, revision }, options);
    const { repo, commit, directory, files } = snapshot;
    const isAdapter = files.has(PEFT_WEIGHTS) && !files.has(MODEL_WEIGHTS_FILE) && !files.has(SHARD_INDEX_FILE);
    const weightsFile = isAdapter ? PEFT_WEIGHTS : findWeightsFile([...files.keys()], model);
    const configFiles = CONFIG_FILES.filter((name) => files.has(name));
    await downloadMissingFiles(snapshot, configFiles, options);
    await check(directory);
    if (withWeights) await downloadMissingFiles(snapshot, [weightsFile], options);
    if (withWeights && weightsFile === SHARD_INDEX_FILE)
      await downloadMissingFiles(snapshot, await readShardNames(directory), options);
    // Last, so that an interrupted update leaves the earlier commit in use offline.
    await writeCommit(repo, commit);
    return { directory, pinnedName: `${id}@${commit}` };
  });
}

/** Lists every file of `repo`. Pass the returned commit as `revision` to download the same versions. */
export function listHubFiles(
  repo: HubRepo,
  options: JobOptions = {},
): Promise<{ commit: string; files: { path: string; size: number }[] }> {
  return runAbortable(options.signal, async () => {
    const snapshot = await openSnapshot(repo, options);
    await writeCommit(snapshot.repo, snapshot.commit);
    const files = Array.from(snapshot.files, ([path, { size }]) => ({ path, size }));
    return { commit: snapshot.commit, files: files.sort((a, b) => (a.path < b.path ? -1 : 1)) };
  });
}

/** Downloads the `paths` that are not cached, and returns the snapshot directory that they are relative to. */
export function downloadHubFiles(repo: HubRepo, paths: readonly string[], options: JobOptions = {}): Promise<string> {
  return runAbortable(options.signal, async () => {
    const snapshot = await openSnapshot(repo, options);
    await downloadMissingFiles(snapshot, paths, options);
    await writeCommit(snapshot.repo, snapshot.commit);
    return snapshot.directory;
  });
}

/** Runs `job`. After an abort it rejects with `signal.reason`, whichever error the abort caused. */
async function runAbortable<T>(signal: AbortSignal | undefined, job: () => Promise<T>): Promise<T> {
  signal?.throwIfAborted();
  return job().finally(() => signal?.throwIfAborted());
}

/** Resolves `revision` on the hub, and falls back to the cached commit and listing. */
async function openSnapshot({ type, id, revision = "main" }: HubRepo, options: JobOptions): Promise<Snapshot> {
  if (!HUB_ID.test(id)) throw new SettingError(`"${id}" is not a hub id (owner/name)`);
  const repo = { type, id, revision: validate(revision, pathSchema, `${id}: the revision "${revision}"`) };
  const cachedCommit = await readCommit(repo);
  const timeoutSignals = cachedCommit ? [AbortSignal.timeout(REVISION_TIMEOUT_MS)] : [];
  try {
    const signal = AbortSignal.any(options.signal ? [options.signal, ...timeoutSignals] : timeoutSignals);
    const requestCommit = (): Promise<string> => fetchCommit(repo, signal);
    // With a cached commit to fall back on, a failure is not retried.
    const commit =
      cachedCommit === revision
        ? cachedCommit
        : await (cachedCommit ? requestCommit() : runWithRetries(requestCommit, options));
    const directory = getCachePath(repo, "snapshots", commit);
    const cachedTree = await readTree(repo, commit);
    if (cachedTree) return { repo, commit, directory, files: cachedTree };
    const files = await fetchTree(repo, commit, options);
    // A cache that cannot be written to still serves the files that it has.
    await mkdir(directory, { recursive: true })
      .then(() => writeTree(repo, commit, files))
      .catch(() => {});
    return { repo, commit, directory, files };
  } catch (error) {
    if (!cachedCommit || options.signal?.aborted) throw error;
    const directory = getCachePath(repo, "snapshots", cachedCommit);
    const cachedTree = await readTree(repo, cachedCommit);
    const files = cachedTree ?? (await scanSnapshot(directory));
    if (files.size === 0) throw error;
    const warn = (message: string): void => options.onProgress?.({ type: "warning", message });
    if (!isHubOffline()) warn(`${getErrorMessage(error)}. Using the cached copy.`);
    if (!cachedTree) warn(`${id}: the cache has no list of its files, so only the ${files.size} found there are used.`);
    return { repo, commit: cachedCommit, directory, files };
  }
}

async function downloadMissingFiles(snapshot: Snapshot, paths: readonly string[], options: JobOptions): Promise<void> {
  const { repo, commit, directory, files } = snapshot;
  const missingFiles = paths.flatMap((path) => {
    const entry = files.get(path);
    if (!entry) throw new NotFoundError(`${repo.id}: there is no file ${path}`);
    return "blob_id" in entry && !existsSync(join(directory, path)) ? { ...entry, repo, commit, path } : [];
  });
  if (missingFiles.length > 0 && isHubOffline()) {
    throw new NotFoundError(
      `${repo.id}: ${missingFiles[0].path} is not in the cache, and HF_HUB_OFFLINE forbids downloading`,
    );
  }
  for (const file of missingFiles) await downloadFile(file, options);
}
