// Ids of the weights that settings name. Every stored result has one in its key, so it is reused only for those weights.
import { stat } from "node:fs/promises";
import { readCacheRecord, writeCacheRecord } from "../clients/cache-identity.ts";
import type { ServerSettings } from "../clients/openai/settings.ts";
import type { ServedWeights, ServerRole } from "../clients/openai/weights-probe.ts";
import { openResponseCache } from "../clients/response-cache.ts";
import { computeDirectoryId, computeWeightsId } from "../model/checkpoint/fingerprint.ts";
import { locateModel } from "../model/checkpoint/metadata.ts";
import { resolveModel } from "../model/hub/resolve.ts";
import {
  isServer,
  listScorerParts,
  type ModelSettings,
  type ScorerSettings,
  toLocalModel,
} from "../scoring/settings.ts";
import { computeFileChecksum } from "../util/checksums.ts";
import { resolveUserPath } from "../util/files.ts";
import type { RegistryOptions, ResourceCache } from "./types.ts";

/** Probes once for each `registry`. If that gives no id, the last one in the reply cache is used. */
export function identifyServer(
  registry: ResourceCache,
  settings: ServerSettings,
  role: ServerRole,
): Promise<ServedWeights> {
  const { cache: cachePath, signal } = registry.options;
  return registry.getOrOpen(["weights", settings, role], async () => {
    const { identifyServedWeights } = await import("../clients/openai/weights-probe.ts");
    const cache = cachePath === undefined ? undefined : await openResponseCache(cachePath);
    try {
      const recordName = ["served weights", settings.url, settings.model, settings.extraBody, role];
      const knownIds = readCacheRecord<string[]>(cache, recordName) ?? [];
      const lastId = knownIds.at(-1);
      const { status, id = lastId } = await identifyServedWeights(settings, role, knownIds, signal);
      if (id !== lastId) {
        writeCacheRecord(cache, recordName, [...knownIds.filter((knownId) => knownId !== id), id]);
        const message = `${settings.url} serves other weights than before, so the earlier weights' cached results are not used`;
        if (lastId) registry.options.onProgress?.({ type: "info", message });
      }
      return { status, id, close: async () => {} };
    } finally {
      cache?.close();
    }
  });
}

/** Of a run, checkpoint, adapter, model directory, hub id or GGUF file. */
export async function identifyLocalModel(model: string, options: RegistryOptions): Promise<string> {
  const { signal, onProgress, modelReaderVersion: readerVersion } = options;
  const path = resolveUserPath(model);
  const stats = await stat(path).catch(() => undefined);
  if (stats?.isFile() || /\.gguf$/i.test(path)) return computeFileChecksum(path, signal);
  return computeWeightsId(await locateModel(model, { signal, onProgress, readerVersion }), signal);
}

export async function identifyModel(
  registry: ResourceCache,
  settings: ModelSettings,
  role: "chat" | "embedder",
): Promise<string | undefined> {
  const { options } = registry;
  if (isServer(settings)) return (await identifyServer(registry, settings, role)).id;
  const { model } = toLocalModel(settings);
  if (role === "chat") return identifyLocalModel(model, options);
  return identifyDirectory(model, options);
}

/** An embedder, classifier or scorer is validated when it is opened. */
async function identifyDirectory(model: string, options: RegistryOptions): Promise<string> {
  const { directory } = await resolveModel(model, { ...options, check: async () => {} });
  return computeDirectoryId(directory, options.signal);
}

export interface ScorerIdentityOptions {
  /** The model that a fluency scorer takes if it names none. */
  base?: string;
  /** For a caller that rejects a changed id: a server's also changes with its hardware. */
  localOnly?: boolean;
}

/** The ids of a scorer's models, joined. It is empty for a scorer without weights. */
export async function identifyScorer(
  registry: ResourceCache,
  settings: ScorerSettings,
  { base, localOnly = false }: ScorerIdentityOptions = {},
): Promise<string> {
  const { options } = registry;
  const ids: (string | undefined)[] = [];
  for (const part of listScorerParts(settings)) {
    if (part.type === "model" || part.type === "fluency") {
      const model = part.model ?? base;
      if (model) ids.push(await identifyDirectory(model, options));
    } else if (part.type === "judge" && !(localOnly && isServer(part.model))) {
      ids.push(await identifyModel(registry, part.model, "chat"));
    } else if (part.type === "server" && !localOnly) {
      ids.push((await identifyServer(registry, part, "reward")).id);
    }
  }
  return ids.join(" ");
}
