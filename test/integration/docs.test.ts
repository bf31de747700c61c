// The manual's examples, run in order in one directory. Tiny models replace the hub's, and a mock replaces every server.
import { execFile } from "node:child_process";
import { cpSync, mkdirSync, symlinkSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { promisify } from "node:util";
import { beforeAll, expect, test } from "vitest";
import { evaluate, exportModel } from "../../src/index.ts";
import { listCodeBlocks, listShellCommands, ROOT } from "../cli/pages.ts";
import { type MockRequest, setUpMockServer } from "../clients/openai/mock-server.ts";
import { formatCsv, formatJsonl } from "../data/helpers.ts";
import { createBenchmarkDirectory, judgeScript } from "../eval/benchmarks.ts";
import { respondAsTeacher } from "../synthesis/helpers.ts";
import { createTemporaryDirectory, writeTinyModel } from "../tiny-model.ts";
import { createTinyConfig, getTinyRun, TINY_PROMPTS } from "../tiny-task.ts";

const PAGES = ["writing", "data", "training", "config", "evaluation", "export", "scoring"];
const pages = ["README.md", ...PAGES.map((name) => `docs/${name}.md`)];
/** The paper's recipes need GPUs. package.test.ts has the studio and `doctor`. */
const NOT_RUN = /paper\/|^studio|^doctor/;
const LOCAL = { device: "cpu", threads: 1 } as const;

const [directory, benchmarks] = [await createTemporaryDirectory(), await createBenchmarkDirectory()];

function createSymlink(name: string, target: string) {
  mkdirSync(dirname(join(directory, name)), { recursive: true });
  symlinkSync(target, join(directory, name));
}

beforeAll(async () => {
  const model = await getTinyRun();
  const exported = async (format, name) => (await exportModel({ model, format, output: join(directory, name) })).output;
  const [writer, gguf] = [await exported("merged", "tiny"), await exported("gguf", "tiny-gguf")];
  await exported("peft", "my-adapter");
  // A directory named like a hub id takes precedence over that id.
  const writers = ["Qwen/Qwen3-0.6B", ...["135M", "360M"].map((size) => `HuggingFaceTB/SmolLM2-${size}-Instruct`)];
  for (const name of writers) createSymlink(name, writer);
  const config = { architectures: ["LlamaForSequenceClassification"], num_labels: 1 };
  createSymlink("Skywork/Skywork-Reward-V2-Qwen3-0.6B", await writeTinyModel({ config }));
  createSymlink("Qwen/Qwen3-Embedding-0.6B", join(ROOT, "test/scoring/fixtures/qwen3"));
  for (const name of ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"]) {
    createSymlink(`sentence-transformers/${name}`, join(ROOT, "test/scoring/fixtures/bert"));
  }
  createSymlink("qwen3-8b-q4_k_m.gguf", join(gguf, "model.gguf"));
  createSymlink("node_modules/dpwriter", ROOT);

  const rows = TINY_PROMPTS.map((prompt) => ({ prompt, story: "the sea is cold" }));
  const own = await createTinyConfig({ output: "runs/mine", sft: { steps: 1 }, rl: { steps: 1 } });
  const files = {
    "stories.csv": formatCsv(rows),
    "prompts.csv": formatCsv(rows.map(({ prompt }) => ({ prompt }))),
    "eval.jsonl": formatJsonl(rows.slice(0, 1)),
    "answers.jsonl": formatJsonl(rows.map(({ prompt }) => ({ prompt, answers: ["the sea", "a fox"] }))),
    "my.yaml": JSON.stringify(own),
    "my-data.yaml": JSON.stringify({ data: { sources: own.sft.data } }),
    "by-prompt.mjs": "export default ({ prompt }) => prompt.instruction.length;",
  };
  for (const [name, text] of Object.entries(files)) writeFileSync(join(directory, name), text);
  const query = { index: 1, domain1: "Verse", query: TINY_PROMPTS[0], checklist: [{ name: "Vivid" }] };
  writeFileSync(join(benchmarks, "benchmark_query/benchmark_all.jsonl"), formatJsonl([query]));
  for (const name of ["quickstart", "grpo", "dpwriter"]) {
    const run = join(directory, "runs", name);
    cpSync(model, run, { recursive: true });
    const prompts = join(directory, "prompts.csv");
    await evaluate({ benchmark: "custom", prompts, model: run, samples: 2, embedder: false, local: LOCAL });
  }
});

function createMockReply(request: MockRequest) {
  const { prompt, body, index } = request;
  if (prompt.startsWith("CRITERION")) return judgeScript(request);
  if (!body.response_format?.json_schema.schema.properties.options) return respondAsTeacher(request);
  return JSON.stringify({ options: Array.from({ length: 16 }, (_, i) => `option number ${i} of call ${index}`) });
}

async function runNode(...args: string[]) {
  const keys = { MY_API_KEY: "made-up", JUDGE_KEY: "made-up" };
  const env = { ...process.env, ...keys, HF_HUB_OFFLINE: "1", DPWRITER_KERNELS: "prebuilt", DPWRITER_THREADS: "1" };
  return (await promisify(execFile)(process.execPath, args, { cwd: directory, env })).stdout;
}

/** The tiny model's reply to any other prompt may be malformed. */
const withTinyPrompt = (text: string) => text.replace(/\b(Write a|A poem) [^"]*/g, TINY_PROMPTS[0]);

/** Extra arguments that shorten a command or prevent network access. */
function getExtraArguments([command, second, ...rest]: string[]): string[] {
  if (command === "eval") return ["-n", "4", ...(second.includes(".") ? [] : ["--path", benchmarks])];
  if (second === "filter") return ["quality={type: module, path: ./by-prompt.mjs}"];
  const trains = ["run", "sft", "rl"].includes(command);
  return trains && (second !== "my.yaml" || rest.length > 0) ? ["--dry-run"] : [];
}

test.each(listShellCommands(pages).filter(({ line }) => !NOT_RUN.test(line)))(
  "$page: dpwriter $line",
  async ({ args, outputFile }) => {
    const { url } = await setUpMockServer(createMockReply, { models: ["MODEL"] });
    const local = args.map((arg) => withTinyPrompt(arg).replace(/^https?:[^#]*/, url));
    const printed = await runNode(join(ROOT, "src/cli/main.ts"), ...local, ...getExtraArguments(args));
    expect(printed).toMatch(/\w/);
    expect(printed).not.toMatch(/undefined|NaN|\[object/);
    if (outputFile) writeFileSync(join(directory, outputFile), printed);
  },
);

test.each(listCodeBlocks(["js"], pages))("$location runs", async ({ code }) => {
  writeFileSync(join(directory, "example.mjs"), withTinyPrompt(code));
  const printed = await runNode("example.mjs");
  expect(printed).toMatch(/\w/);
  expect(printed).not.toMatch(/undefined|NaN|\[object/);
});
