// A config is layers: the recipes that it extends, the file itself, then key.path=value overrides.
import { existsSync, globSync, readdirSync } from "node:fs";
import { basename, dirname, extname, join, resolve } from "node:path";
import { parse } from "yaml";
import { FormatError, NotFoundError, SettingError } from "../../util/errors.ts";
import { readOptionalUtf8, resolveUserPath, withErrorContext } from "../../util/files.ts";
import { isSameOrigin } from "../../util/origin.ts";
import { PACKAGE_ROOT } from "../../util/package.ts";
import { checkConfig, type SourceLocator } from "./check.ts";
import { findPreviousDefaults, getValue } from "./previous-defaults.ts";
import type { Config, ConfigInput } from "./schema.ts";

type Layer = Record<string, unknown>;

interface MergedLayers {
  settings: unknown;
  /** What was merged, in order, with the names that errors show. */
  sources: { name: string; layer: unknown }[];
}

/** A YAML file, the name of a shipped recipe, several of them joined by "+", or the settings themselves. */
export type ConfigSource = string | (Partial<ConfigInput> & { extends?: string | string[] });

const RECIPES = join(PACKAGE_ROOT, "recipes");
/** Keys whose values may name a file or directory. */
const PATH_KEYS = [
  "model",
  "path",
  "data",
  "prompts",
  "method",
  "selector",
  "embedder",
  "tokenizer",
  "teacher",
  "judge",
  "sources",
  "exclude",
  "opponents",
  "cache",
];
/** Keys whose sections describe a server, or a local model and its device. */
const MODEL_KEYS = ["model", "embedder", "teacher", "judge"];

export function listRecipes(): string[] {
  const files = readdirSync(RECIPES, { recursive: true, encoding: "utf8" }).filter((file) => file.endsWith(".yaml"));
  return files.map((file) => file.slice(0, -".yaml".length).replaceAll("\\", "/")).sort();
}

/** Checks the whole config, and loads no model. Relative paths are resolved against the file that holds them. */
export function loadConfig(source: ConfigSource, overrides: readonly string[] = []): Promise<Config> {
  return loadChecked(source, overrides, checkConfig);
}

export async function loadChecked<T extends { output: string }>(
  source: ConfigSource,
  overrides: readonly string[] = [],
  check: (input: unknown, locateSource: SourceLocator) => T,
): Promise<T> {
  const configName = typeof source === "string" ? source : "config";
  const cwd = process.cwd();
  const names = typeof source !== "string" ? [] : existsSync(source) ? [source] : source.split("+");
  const base =
    names.length === 1
      ? await readLayer(names[0], cwd, [])
      : await applyExtends(configName, typeof source === "string" ? { extends: names } : source, cwd, []);
  const stems = names.map((name) => basename(name).replace(/\.(ya?ml|json)$/i, ""));
  const output = stems.length > 0 ? join("runs", stems.join("+")) : undefined;
  const layers = overrides.map((override) => resolvePaths(parseOverride(override), cwd));
  // The overrides are applied once more as one layer, so that an `apiKeyEnv` may come before the `url` that it is for.
  const input = [base.settings, ...layers, layers.reduce(merge, {})].reduce(merge, { output }) as Layer;

  // An override is named by its key alone, since its value may be a secret.
  const sources = [
    ...base.sources,
    ...layers.map((layer, index) => ({ name: `override ${overrides[index].split("=")[0]}`, layer })),
  ];
  const locateSource: SourceLocator = (path) =>
    (path.length > 0 && sources.findLast(({ layer }) => getValue(layer, path.map(String)) !== undefined)?.name) ||
    configName;
  const config = check((await readPreviousDefaults(input)).reduce(merge, input), locateSource);
  return { ...config, output: resolveUserPath(config.output) };
}

/** If `input.output` is a run with a checkpoint, a layer for each default that has changed since it was started. */
async function readPreviousDefaults(input: Layer): Promise<unknown[]> {
  if (typeof input.output !== "string") return [];
  const file = join(resolveUserPath(input.output), "config.yaml");
  if (!existsSync(file) || globSync("{sft,rl}/step-*", { cwd: dirname(file) }).length === 0) return [];
  const storedConfig = parseYaml((await readOptionalUtf8(file)) ?? "", file);
  return findPreviousDefaults(input, storedConfig).map(({ path, value }) => createLayer(path, value));
}

function createLayer(path: readonly string[], value: unknown): unknown {
  return path.reduceRight((inner, key) => ({ [key]: inner }), value);
}

/** `ancestors` are the files that extend this one, directly or not. */
async function readLayer(name: string, directory: string, ancestors: readonly string[]): Promise<MergedLayers> {
  const file = listRecipes().includes(name) ? join(RECIPES, `${name}.yaml`) : resolve(directory, name);
  if (ancestors.includes(file)) throw new SettingError(`${file}: it extends itself`);
  if (existsSync(join(file, "config.yaml"))) throw new SettingError(`${file} is a directory: name its config.yaml`);
  const text = await readOptionalUtf8(file);
  if (text === undefined) {
    throw new NotFoundError(`${file}: no such file, and no such recipe (${listRecipes().join(", ")})`);
  }
  const layer = parseYaml(text, file);
  if (!isLayer(layer)) throw new FormatError(`${file}: expected settings, such as "model: NAME"`);
  return applyExtends(ancestors.length > 0 ? file : name, layer, dirname(file), [...ancestors, file]);
}

async function applyExtends(
  name: string,
  { extends: parentNames, ...ownSettings }: Layer,
  directory: string,
  ancestors: readonly string[],
): Promise<MergedLayers> {
  const layer = resolvePaths(ownSettings, directory);
  const parents: MergedLayers[] = [];
  for (const parentName of [parentNames ?? []].flat()) {
    parents.push(await readLayer(`${parentName}`, directory, ancestors));
  }
  const inherited = parents.map(({ settings }) => settings).reduce(merge, {}) as Layer;
  return {
    // Two configs must not share a run directory by inheritance.
    settings: parents.length > 0 ? merge({ ...inherited, output: undefined }, layer) : layer,
    sources: [...parents.flatMap(({ sources }) => sources), { name, layer }],
  };
}

function parseYaml(text: string, source: string): unknown {
  return withErrorContext(source, () => parse(text));
}

function parseOverride(override: string): unknown {
  const [, path, value] = override.match(/^([\w.-]+)=(.*)$/s) ?? [];
  if (!path) throw new SettingError(`"${override}" is not an override: write key.path=value`);
  return createLayer(path.split("."), parseYaml(value, override));
}

function isLayer(value: unknown): value is Layer {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/**
 * Lists replace, null removes, and a section of another `type` starts afresh. A section whose `url` changes origin does
 * not inherit `apiKeyEnv`.
 */
function merge(base: unknown, override: unknown): unknown {
  if (!isLayer(override)) return override;
  const inherited = isLayer(base) && (override.type === undefined || override.type === base.type) ? base : {};
  const merged = new Map(Object.entries(inherited));
  if (inherited.url && override.url !== undefined && !isSameOrigin(inherited.url, override.url))
    merged.delete("apiKeyEnv");
  for (const [key, value] of Object.entries(override)) {
    if (value !== undefined) merged.set(key, merge(getBaseValue(key, merged.get(key), value), value));
  }
  return Object.fromEntries(merged);
}

/** What the later layer's `over` is merged into, given the earlier layers' `under` for the same `key`. */
function getBaseValue(key: string, base: unknown, override: unknown): unknown {
  if (!isLayer(override)) return base;
  // `data.encoding=…` refines `data: FILE`.
  if (typeof base === "string" && (key === "data" || key === "prompts")) return { path: base };
  if (!MODEL_KEYS.includes(key)) return base;
  // `embedder.device=…` refines `embedder: NAME`.
  if (typeof base === "string" && "device" in override) return { model: base };
  // A server and a local model inherit nothing from each other.
  const changesKind =
    isLayer(base) && (("url" in base && "device" in override) || ("device" in base && "url" in override));
  return changesKind ? undefined : base;
}

/** A value that names something in `directory`, or starts as a path does, becomes absolute. Hub ids stay. */
function resolvePaths(value: unknown, directory: string, key = ""): unknown {
  if (Array.isArray(value)) return value.map((item) => resolvePaths(item, directory, key));
  // A server's `model` is a name of its own, even if another layer has the address.
  if (isLayer(value) && !("url" in value) && ("device" in value || !MODEL_KEYS.includes(key))) {
    return Object.fromEntries(
      Object.entries(value).map(([name, inner]) => [name, resolvePaths(inner, directory, name)]),
    );
  }
  if (typeof value !== "string" || value === "" || !(PATH_KEYS.includes(key) || key === "output")) return value;
  if (value.startsWith("~")) return resolveUserPath(value);
  const isName = (key === "method" || key === "selector") && !extname(value);
  const isPath = key === "output" || /^\.\.?[/\\]/.test(value) || (!isName && existsSync(resolve(directory, value)));
  return isPath ? resolve(directory, value) : value;
}
