// Selects the files of a directory or data set by the Hugging Face Hub's conventions.
import { z } from "zod";
import { FormatError, getErrorMessage, NotFoundError, SettingError } from "../util/errors.ts";
import { withErrorContext } from "../util/files.ts";
import type { JobOptions } from "../util/progress.ts";
import { validateContent } from "../util/validation.ts";
import { detectFormat } from "./formats/index.ts";
import { formatNameList } from "./records/rows.ts";
import type { DataSource } from "./records/source.ts";

export const CARD_FILE = "README.md";

/** Hidden files, Excel's lock files and data set metadata. */
const IGNORED_PATH =
  /(^|\/)(\.|~\$|__)|(^|\/)((readme|licen[cs]e|requirements)\.txt|(config|state|dataset_(infos?|dict))\.json)$/i;

const SPLIT_KEYWORDS = {
  train: ["train", "training"],
  validation: ["validation", "valid", "val", "dev"],
  test: ["test", "testing", "eval", "evaluation"],
};
/** The split of files whose paths name none. */
const UNNAMED_SPLIT = "other";

const patternsSchema = z.union([z.string(), z.array(z.string())]);
const configSchema = z.object({
  config_name: z.coerce.string(),
  default: z.boolean().optional(),
  data_dir: z.string().optional(),
  data_files: z.union([patternsSchema, z.array(z.object({ split: z.string(), path: patternsSchema }))]).optional(),
});
type SubsetConfig = z.infer<typeof configSchema>;

/** `paths` are relative and "/"-separated; `card` is the text of the data set's README.md. */
export async function chooseFiles(
  paths: readonly string[],
  card: string | undefined,
  source: DataSource,
  { onProgress }: JobOptions,
): Promise<string[]> {
  const dataPaths = paths
    .filter((path) => !IGNORED_PATH.test(path) && (source.format ? path !== CARD_FILE : detectFormat(path)))
    .sort(new Intl.Collator("en", { numeric: true }).compare);
  if (dataPaths.length === 0)
    throw new NotFoundError(`${source.path}: no data files among ${formatNameList(paths) || "its contents"}`);
  const candidates = source.files ? filterByGlob(dataPaths, source.files) : dataPaths;
  if (candidates.length === 0)
    throw new NotFoundError(`${source.path}: files=${source.files} matches none of ${formatNameList(dataPaths)}`);
  if (source.files && !source.split && !source.subset) return candidates;

  const splits = groupBySplit(candidates, await findSubsetConfig(card, source));
  const names = [...splits.keys()];
  const requestedSplit = source.split ?? "train";
  const selectedPaths =
    splits.get(requestedSplit) ??
    splits.get(normalizeSplitName(requestedSplit) ?? requestedSplit) ??
    (requestedSplit === "train" ? splits.get(UNNAMED_SPLIT) : undefined) ??
    (!source.split && names.length === 1 ? splits.get(names[0]) : undefined);
  if (!selectedPaths)
    throw new SettingError(
      `${source.path}: no split "${requestedSplit}"; set split to one of ${formatNameList(names)}`,
    );
  const ignoredPaths = [...new Set(candidates).difference(new Set(selectedPaths))];
  if (ignoredPaths.length > 0 && !source.split) {
    const message = `${source.path}: read ${formatNameList(selectedPaths)}, not ${formatNameList(ignoredPaths)}; split, subset or files picks others`;
    onProgress?.({ type: "warning", message });
  }
  return selectedPaths;
}

/** Returns the requested or default subset from the card's YAML header, if the header defines any. */
async function findSubsetConfig(
  card: string | undefined,
  { path, subset }: DataSource,
): Promise<SubsetConfig | undefined> {
  const yaml = card?.match(/^\s*---\r?\n(.*?)\r?\n---/s)?.[1] ?? "";
  const configs = /^configs:/m.test(yaml) ? await parseConfigs(yaml, `${path}/${CARD_FILE}`) : [];
  if (configs.length <= 1 && !subset) return configs[0];
  const config = configs.find(({ config_name, default: isDefault }) =>
    subset ? config_name === subset : isDefault || config_name === "default",
  );
  if (config) return config;
  const names = formatNameList(configs.map(({ config_name }) => config_name));
  const advice = names ? `set subset to one of ${names}` : "it has no subsets";
  throw new SettingError(`${path}: no subset "${subset ?? "default"}"; ${advice}`);
}

async function parseConfigs(yaml: string, file: string): Promise<SubsetConfig[]> {
  const { parse } = await import("yaml");
  const header = await Promise.try(() => parse(yaml, { logLevel: "error" })).catch((cause) => {
    throw new FormatError(`${file}: ${getErrorMessage(cause)}; set files to read the data without it`, { cause });
  });
  // Older cards list bare names, which say nothing about files.
  const configs = [header.configs].flat().filter((config) => config && typeof config === "object");
  return validateContent(configs, z.array(configSchema), `${file}: configs`);
}

function groupBySplit(paths: readonly string[], config: SubsetConfig | undefined): Map<string, string[]> {
  const splits = new Map<string, string[]>();
  const addFile = (split: string, path: string): number => splits.getOrInsert(split, []).push(path);
  const prefix = config?.data_dir ? `${config.data_dir.replace(/\/$/, "")}/` : "";
  if (!config?.data_files)
    for (const path of filterByGlob(paths, "**", prefix)) addFile(inferSplit(path) ?? UNNAMED_SPLIT, path);
  for (const entry of [config?.data_files ?? []].flat()) {
    const { split, path } = typeof entry === "string" ? { split: "train", path: entry } : entry;
    for (const file of filterByGlob(paths, path, prefix)) addFile(split, file);
  }
  return splits;
}

/** Uses a shard's name, as in data/train_sft-00000-of-00003.parquet, or else the first split keyword in `path`. */
function inferSplit(path: string): string | undefined {
  const shard = path.match(/^data\/(\w+)-\d{5}-of-\d{5}/)?.[1];
  if (shard) return normalizeSplitName(shard) ?? shard;
  return path
    .split(/[-._ \d/]+/)
    .map(normalizeSplitName)
    .find(Boolean);
}

function normalizeSplitName(word: string): string | undefined {
  return Object.entries(SPLIT_KEYWORDS).find(([, words]) => words.includes(word.toLowerCase()))?.[0];
}

const WILDCARDS: Record<string, string> = { "**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]" };

function filterByGlob(paths: readonly string[], patterns: string | string[], prefix = ""): string[] {
  const expressions = [patterns].flat().map((pattern) => {
    const source = (prefix + pattern)
      .replace(/^\.\//, "")
      .replace(/\*\*\/|\*\*|\[\w[\w-]*\]|[^\w/]/g, translateGlobToken);
    return withErrorContext(`The file pattern "${pattern}"`, () => new RegExp(`^${source}$`));
  });
  return paths.filter((path) => expressions.some((expression) => expression.test(path)));
}

function translateGlobToken(part: string): string {
  return WILDCARDS[part] ?? (part.length > 1 ? part : RegExp.escape(part));
}
