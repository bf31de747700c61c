// npm run study -- [--tiny] [--only VARIANT,…] [--seeds 0,1,2] [--tuning] [--output DIR] [key.path=value…]
// Trains each variant on each seed from one cold start, evaluates them, and compares. An interrupted study resumes.
import { execFileSync } from "node:child_process";
import { join, resolve } from "node:path";
import { parseArgs } from "node:util";
import { loadConfig, run } from "../src/index.ts";
import { writeTinyTask } from "./tiny-task.mjs";
import { VARIANTS } from "./variants.mjs";

const options = {
  tiny: { type: "boolean" },
  tuning: { type: "boolean" },
  only: { type: "string" },
  seeds: { type: "string" },
  output: { type: "string" },
};
const { values: flags, positionals } = parseArgs({ options, allowPositionals: true });
const outputDirectory = resolve(flags.output ?? (flags.tiny ? "runs/tiny-study" : "runs/study"));
const names = flags.only?.split(",") ?? (flags.tiny ? Object.keys(VARIANTS) : ["grpo", "lexical", "dpwriter"]);
const seeds = (flags.seeds ?? (flags.tiny ? "0,1,2,3" : "0,1,2")).split(",");
const unknownName = names.find((name) => !Object.hasOwn(VARIANTS, name));
if (unknownName) throw new Error(`No variant is named ${unknownName}. There are: ${Object.keys(VARIANTS).join(", ")}`);

async function createStudyConfig() {
  if (!flags.tuning) return "study";
  const prompts = join(import.meta.dirname, "../data/one-liners/tuning-prompts.jsonl");
  return { extends: "study", eval: [{ ...(await loadConfig("study")).eval[0], name: "tuning", prompts }] };
}
const config = flags.tiny
  ? await writeTinyTask(join(outputDirectory, "task"), flags.tuning ? "tuning" : "eval")
  : await createStudyConfig();

async function trainVariant(name, overrides, functions) {
  const output = join(outputDirectory, name);
  const startTime = performance.now();
  await run({ config, overrides: [...positionals, ...overrides, `output=${JSON.stringify(output)}`], ...functions });
  console.error(`${name}: ${Math.round((performance.now() - startTime) / 1000)} s`);
  return output;
}

const coldStart = await trainVariant("cold-start", ["rl=null"]);
for (const seed of seeds) {
  for (const name of names) {
    const { overrides = [], ...functions } = VARIANTS[name];
    await trainVariant(
      join(name, seed),
      ["sft=null", `model=${JSON.stringify(coldStart)}`, `seed=${seed}`, ...overrides],
      functions,
    );
  }
}
const command = [join(import.meta.dirname, "../src/cli/main.ts"), "compare"];
execFileSync(process.execPath, [...command, coldStart, ...names.map((name) => join(outputDirectory, name))], {
  cwd: outputDirectory,
  stdio: "inherit",
});
