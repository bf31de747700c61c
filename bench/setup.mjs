// Installs the peers and creates the models, once, under .cache/bench.
import { execFileSync, spawnSync } from "node:child_process";
import { existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { exportModel } from "../src/index.ts";
import { resolveModel } from "../src/model/hub/resolve.ts";
import { QWEN_SHAPES } from "./model-shapes.mjs";
import { writeRandomModel } from "./random-model.mjs";

export const CACHE_DIRECTORY = join(import.meta.dirname, "..", ".cache", "bench");
const SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct";
const PACKAGES = ["torch==2.16.0", "transformers", "peft", "trl", "sentence-transformers", "datasets", "datasketch"];
const runCommand = (command, ...args) => execFileSync(command, args, { stdio: ["ignore", 2, 2] });

/** Returns the cached path of `name`. Calls `create` unless an earlier run completed it. */
export async function getOrCreate(name, create) {
  const path = join(CACHE_DIRECTORY, name);
  if (!existsSync(`${path}.done`)) {
    rmSync(path, { recursive: true, force: true });
    mkdirSync(CACHE_DIRECTORY, { recursive: true });
    await create(path);
    writeFileSync(`${path}.done`, "");
  }
  return path;
}

export async function installPython() {
  if (process.env.BENCH_PYTHON) return process.env.BENCH_PYTHON;
  const directory = await getOrCreate("python", (path) => {
    runCommand("python3", "-m", "venv", path);
    runCommand(join(path, "bin", "pip"), "install", "--quiet", ...PACKAGES);
  });
  return join(directory, "bin", "python");
}

export async function installLlamaServer() {
  if (!spawnSync("llama-server", ["--version"]).error) return "llama-server";
  const directory = await getOrCreate("llama.cpp", (path) =>
    runCommand("micromamba", "create", "-q", "-y", "-p", path, "-c", "conda-forge", "llama.cpp=*=cpu*"),
  );
  return join(directory, "bin", "llama-server");
}

export async function exportSmolGguf(type) {
  return join(
    await getOrCreate(`smol-${type}`, (output) => exportModel({ model: SMOL, format: "gguf", type, output })),
    "model.gguf",
  );
}

/** Changes to SmolLM2's config. */
const RANDOM_MODELS = {
  "smol-reward": { architectures: ["LlamaForSequenceClassification"], id2label: { 0: "score" } },
  ...QWEN_SHAPES,
};

export async function prepareModel(name) {
  if (name === "minilm") return "sentence-transformers/all-MiniLM-L6-v2";
  const { directory } = await resolveModel(SMOL);
  return name === "smol"
    ? directory
    : getOrCreate(name, (path) => writeRandomModel(path, deriveModelFiles(directory, RANDOM_MODELS[name])));
}

/** SmolLM2's JSON files, with `changes` to its config and its tokenizer padded to `vocab_size`. */
function deriveModelFiles(smolDirectory, changes) {
  const readJsonFile = (file) => JSON.parse(readFileSync(join(smolDirectory, file), "utf8"));
  const config = { ...readJsonFile("config.json"), ...changes };
  const tokenizer = readJsonFile("tokenizer.json");
  for (let id = Object.keys(tokenizer.model.vocab).length; id < config.vocab_size; id++)
    tokenizer.model.vocab[`filler${id}`] = id;
  return {
    "config.json": config,
    "tokenizer.json": tokenizer,
    "tokenizer_config.json": readJsonFile("tokenizer_config.json"),
  };
}
