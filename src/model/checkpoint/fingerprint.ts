import { hash } from "node:crypto";
import { existsSync } from "node:fs";
import { readdir, stat } from "node:fs/promises";
import { join } from "node:path";
import { computeFileChecksums } from "../../util/checksums.ts";
import type { LocatedModel } from "./metadata.ts";

const WEIGHTS_FILE = /^(?!optimizer|consolidated).*\.safetensors$/;
/** Other tools add files to a model's directory, so only the files that affect its outputs are hashed. */
const CONFIG_FILES = [
  "1_Pooling/config.json",
  "adapter_config.json",
  "chat_template.jinja",
  "checkpoint.json",
  "config.json",
  "generation_config.json",
  "sentence_bert_config.json",
  "tokenizer.json",
  "tokenizer_config.json",
];

/** Identifies a model's files by their hub commit, or else by their sizes and modification times. */
export async function computeFingerprint({ directory, pinnedName, checkpoint }: LocatedModel): Promise<unknown[]> {
  return [
    pinnedName,
    pinnedName === directory && (await listFileStamps(directory)),
    checkpoint && (await listFileStamps(checkpoint.directory)),
  ];
}

async function listFileStamps(directory: string): Promise<string[]> {
  const names = (await readdir(directory)).filter((name) => /\.(safetensors|json|jinja)$/.test(name)).sort();
  const stats = await Promise.all(names.map((name) => stat(join(directory, name))));
  return stats.map(({ size, mtimeMs }, i) => `${names[i]} ${size} ${mtimeMs}`);
}

/** Depends on the content of a model's files alone: a copy has the same id, and a file with a restored mtime does not. */
export async function computeWeightsId(model: LocatedModel, signal?: AbortSignal): Promise<string> {
  const { directory, pinnedName, checkpoint } = model;
  // A hub commit fixes the content, of which a cluster run downloads only part.
  const baseId = pinnedName === directory ? await computeDirectoryId(directory, signal) : pinnedName;
  return computeId([baseId, checkpoint && (await computeDirectoryId(checkpoint.directory, signal))]);
}

export async function computeDirectoryId(directory: string, signal?: AbortSignal): Promise<string> {
  const names = [
    ...(await readdir(directory)).filter((name) => WEIGHTS_FILE.test(name)),
    ...CONFIG_FILES.filter((name) => existsSync(join(directory, name))),
  ];
  return computeId(await computeFileChecksums(directory, names, signal));
}

function computeId(value: unknown): string {
  return hash("sha256", JSON.stringify(value)).slice(0, 16);
}
