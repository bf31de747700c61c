// A writing task that a tiny model learns in seconds. The plan's first aspect picks a theme, which determines the answer.
import { createHash } from "node:crypto";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { mkdir, mkdtemp, rename, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { DEFAULT_ASPECTS } from "../src/method/aspects.ts";
import { sft } from "../src/pipeline/run.ts";
import { createTemporaryDirectory, writeTinyModel } from "./tiny-model.ts";

export { default as tinyQuality } from "./tiny-quality.js";

export const TINY_PROMPTS = ["write a poem", "write a story", "write a song", "write a letter"];
export const TINY_THEMES = {
  sea: "the sea is cold and deep",
  fox: "the fox was red in snow",
  moon: "the moon has pale thin light",
  king: "the king will lose his crown",
};

/** Every prompt with every theme and both endings. */
export const TINY_EXAMPLES = TINY_PROMPTS.flatMap((instruction) =>
  Object.entries(TINY_THEMES).flatMap(([theme, line]) =>
    ["tonight", "maybe"].map((ending) => ({
      instruction,
      plan: {
        goal: `tell about one ${theme}`,
        info: `show that ${theme} closely`,
        struct: "start then end soon",
        lang: "use short plain words",
        pres: "keep to single line",
      },
      reasoning: "so be it",
      answer: `${line} ${ending}`,
    })),
  ),
);

const ROOT = join(import.meta.dirname, "..");
const TASK_SOURCES = [
  "test/tiny-task.ts",
  "test/tiny-model.ts",
  "test/model/tiny-tokenizer.ts",
  "src/method/aspects.ts",
];
const MODEL_SOURCES = ["src/engine/local/model.ts", "src/model/safetensors/tensors.ts", "src/util/random.ts"];
const RUN_SOURCES = ["data", "engine/local", "method", "model", "pipeline", "run", "train"].map(
  (name) => `src/${name}`,
);

/** A directory that `populate` fills once for each version of the sources. Of two processes, the first to finish wins. */
async function getCachedDirectory(name: string, sources: string[], populate: (directory: string) => Promise<unknown>) {
  const hash = createHash("sha256");
  for (const source of sources.map((path) => join(ROOT, path))) {
    const files = /\.\w+$/.test(source) ? [""] : readdirSync(source, { recursive: true, encoding: "utf8" }).sort();
    for (const file of files) if (/^$|\.ts$/.test(file)) hash.update(readFileSync(join(source, file)));
  }
  const cache = join(tmpdir(), "dpwriter-test-cache");
  const directory = join(cache, `${name}-${hash.digest("hex").slice(0, 16)}`);
  if (existsSync(directory)) return directory;
  await mkdir(cache, { recursive: true });
  const partial = await mkdtemp(join(cache, "partial-"));
  await populate(partial);
  await rename(partial, directory).catch(() => rm(partial, { recursive: true }));
  return directory;
}

/** The paths of the random base model, the cold-start data, the prompts and the scorer's module. Do not change them. */
export async function getTinyTask() {
  const directory = await getCachedDirectory("task", [...TASK_SOURCES, ...MODEL_SOURCES], async (directory) => {
    const texts = TINY_EXAMPLES.flatMap(({ plan, ...rest }) => [...Object.values(plan), ...Object.values(rest)]);
    const text = [...texts, ...DEFAULT_ASPECTS.map(({ label }) => label), "user assistant"].join(" ");
    await writeTinyModel({
      directory: join(directory, "model"),
      words: [...new Set(text.match(/[a-z]+/gi))],
      // An adapter cannot scale the logits, so the base model must already allow confident predictions.
      edit: (name, data) => name.endsWith("model.norm.weight") && data.fill(5),
    });
    const formatJsonl = (rows: object[]) => rows.map((row) => `${JSON.stringify(row)}\n`).join("");
    await writeFile(join(directory, "data.jsonl"), formatJsonl(TINY_EXAMPLES));
    await writeFile(
      join(directory, "prompts.jsonl"),
      formatJsonl(TINY_PROMPTS.map((instruction) => ({ instruction }))),
    );
  });
  const [model, data, prompts] = ["model", "data.jsonl", "prompts.jsonl"].map((name) => join(directory, name));
  return { model, data, prompts, quality: join(ROOT, "test/tiny-quality.js") };
}

// biome-ignore lint/suspicious/noExplicitAny: tests set and read any key.
type Settings = Record<string, any>;

function mergeSettings(base: Settings, overrides: Settings): Settings {
  const isSection = (value: unknown) => value?.constructor === Object;
  const entries = Object.entries(overrides).map(([key, value]) => [
    key,
    isSection(value) && isSection(base[key]) && !value.type ? mergeSettings(base[key], value) : value,
  ]);
  return { ...base, ...Object.fromEntries(entries) };
}

/**
 * A config for `run`, with a new output directory. Sections of `overrides` are merged in, and undefined removes one.
 * For RL alone: `tinyConfig({ model: await tinyRun(), sft: undefined })`.
 */
export async function createTinyConfig(overrides: Settings = {}) {
  const { model, data, prompts, quality } = await getTinyTask();
  const config = {
    model,
    output: overrides.output ?? join(await createTemporaryDirectory(), "run"),
    device: "cpu",
    local: { threads: 1 },
    limits: { promptTokens: 64, responseTokens: 96 },
    quality: { type: "module", path: quality },
    sft: { data, steps: 200, batchSize: 4, learningRate: 5e-3, tokenLearningRate: 1e-2, saveEvery: 1000 },
    rl: {
      prompts,
      steps: 2,
      promptsPerStep: 2,
      groupSize: 4,
      learningRate: 3e-4,
      branching: { branchFactor: 8, aspectTokens: 8 },
      reward: { calibrate: false, semanticWeight: 0 },
    },
  };
  return mergeSettings(config, overrides);
}

/** The directory of a cold-started LoRA run with the default aspects. It is shared: copy it before changing it. */
export function getTinyRun() {
  return getCachedDirectory(
    "run",
    [...TASK_SOURCES, ...RUN_SOURCES, "src/util/random.ts", "package-lock.json"],
    async (output) => sft({ config: await createTinyConfig({ output, rl: undefined }) }),
  );
}
