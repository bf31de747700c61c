// node bench/scale.mjs [--only NAME,…]
// Runs every command and public function on an input and on one ten times larger, each in a fresh process, with the
// tests' tiny models and mock server. A command's CPU time includes its start-up; a function's is of the call alone.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { cpSync, mkdirSync, mkdtempDisposableSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { text } from "node:stream/consumers";
import { parseArgs } from "node:util";
import * as api from "../src/index.ts";
import { makeDisposable } from "../src/util/disposable.ts";
import { range } from "../src/util/numbers.ts";
import { createRandom } from "../src/util/random.ts";
import { OPTIMIZER_OPTIONS } from "./workloads.mjs";

const ROOT = join(import.meta.dirname, "..");
const { values: flags } = parseArgs({ options: { only: { type: "string" }, call: { type: "string" } } });
const { env } = process;

const random = createRandom("scale");
const createWords = (count) => range(count).map(() => `w${Math.floor(5000 * random() ** 2).toString(36)}`);
const createText = (count) => createWords(count).join(" ");
const consumeRows = async (streamInputRows) => {
  for await (const _ of streamInputRows);
};

const prompt = { instruction: "write a poem" };
const config = "config.yaml";
const model = "cold";
const embedder = join(ROOT, "test/scoring/fixtures/bert");
const quality = { type: "model", model: "reward" };
const createBuildOptions = (sources) => ({ config: { output: "out", data: { sources, teacher: { url: env.MOCK } } } });
const createItems = (n) => range(n).map(() => ({ prompt, answer: createText(20) }));
const createTrace = (n) => ({
  tokens: range(n + 1).map((i) => i % 256),
  trained: range(n, 1),
  logprobs: Array(n).fill(-5),
});
const grpo = { clip: 0.2, klWeight: 0, aggregation: "token-mean", temperature: 1, passes: 1 };
const createCandidates = (n) => range(n).map(() => ({ text: createText(20), units: createWords(20), closed: true }));
const planner = { propose: async (parents, _, count) => parents.map(() => createCandidates(count)) };
const createTexts = (n, length = 20) => range(n).map(() => createText(length));
const createRunOptions = (...overrides) => ({ config, overrides });
const openColdStartPolicy = async () => (await api.openPolicy({ model })).policy;
const streamInputRows = (name) => api.streamRows(`${name}.jsonl`);
const callConcurrently = (n, opening, call) =>
  opening.then((opened) => Promise.all(range(n).map((i) => call(opened, i))));
const createSamples = (n) => range(n).map((i) => ({ trace: createTrace(100 + i), advantage: 1 }));
const createGroup = (n) => ({
  prompt,
  samples: createTexts(n, 200).map((answer) => ({ answer, quality: 12 })),
  broken: [],
});
const reward = { preset: "default", diversityWeight: 0.6, threshold: 10 };
const branching = { aspects: api.DEFAULT_ASPECTS, groupSize: 8, selector: api.ngramSelector };
const equivalence = { type: "embedding", model: embedder, threshold: 0.9 };
const createScoringCase = (benchmark, options) => () =>
  api.evaluate({ benchmark, from: `${benchmark}.json`, ...options });

/** The small input's size and unit, and a command line or a call. `n` is the size; files are in the working directory. */
const CASES = {
  "dpwriter --help": [0, "", () => ""],
  "dpwriter doctor": [0, "", () => ""],
  "dpwriter run": [2, "steps of both stages", (n) => `${config} sft.steps=${n} rl.steps=${n}`],
  "dpwriter run --dry-run": [300, "rows", () => `${config} sft.data=plans.jsonl`],
  "dpwriter sft": [5, "steps", (n) => `${config} sft.steps=${n}`],
  "dpwriter rl": [2, "steps", (n) => `${config} sft=null rl.steps=${n}`],
  "dpwriter write": [4, "drafts", (n) => `poem -m cold -n ${n}`],
  "dpwriter data inspect": [5000, "rows of CSV", () => "stories.csv"],
  "dpwriter data build": [30, "rows", () => `few.jsonl --teacher ${env.MOCK} -o out`],
  "dpwriter data filter": [4, "prompts", () => `${config} data.filter.prompts=prompts.jsonl --model cold`],
  "dpwriter diversity": [500, "prompts", () => "answers.jsonl"],
  "dpwriter eval": [4, "prompts", () => `prompts.jsonl -m ${env.MOCK} --judge ${env.MOCK} -n 8 --no-embedder -o out`],
  "dpwriter compare": [500, "prompts", () => "runs/a runs/b"],
  "dpwriter export": [10, "layers", () => "deep -f gguf -t q8_0 -o out"],
  "dpwriter studio": [3000, "steps shown", () => "--port 0"],
  doctor: [0, "", () => api.doctor()],
  loadConfig: [100, "overrides", (n) => api.loadConfig(config, Array(n).fill("seed=1"))],
  run: [1, "steps of both stages", (n) => api.run(createRunOptions(`sft.steps=${n}`, `rl.steps=${n}`))],
  sft: [3, "rows a step", (n) => api.sft(createRunOptions("sft.steps=1", `sft.batchSize=${n}`))],
  rl: [
    2,
    "prompts a step",
    (n) => api.rl(createRunOptions("sft=null", "rl.prompts=prompts.jsonl", `rl.promptsPerStep=${n}`)),
  ],
  dryRun: [300, "rows", () => api.dryRun(createRunOptions("sft.data=plans.jsonl"))],
  readMetrics: [3000, "steps", () => api.readMetrics("runs/a/rl")],
  write: [16, "candidates", (n) => api.write({ prompt, model, seed: 0, branchFactor: n })],
  openWriter: [
    2,
    "requests",
    (n) => callConcurrently(n, api.openWriter({ model }), (resource, seed) => resource.write({ prompt, seed })),
  ],
  writeAll: [4, "prompts", () => api.writeAll({ prompts: "prompts.jsonl", model, n: 2, seed: 0, output: "out" })],
  streamRecords: [5000, "rows of CSV", () => consumeRows(api.streamRecords("stories.csv"))],
  streamRows: [5000, "rows of JSONL", () => consumeRows(streamInputRows("stories"))],
  readExamples: [5000, "rows of JSON", () => api.readExamples("stories.json")],
  inspectData: [5000, "rows of JSONL", () => api.inspectData({ source: "stories.jsonl" })],
  dedupeRows: [
    5000,
    "rows",
    () => consumeRows(api.dedupeRows(streamInputRows("stories"), { exclude: streamInputRows("few") })),
  ],
  buildData: [30, "rows", () => api.buildData(createBuildOptions("few.jsonl"))],
  estimateData: [5000, "rows", () => api.estimateData(createBuildOptions("stories.jsonl"))],
  filterData: [4, "prompts", () => api.filterData({ model, ...createRunOptions("data.filter.prompts=prompts.jsonl") })],
  diversity: [100, "answers", (n) => api.diversity({ embedder, texts: [{ prompt: "", answers: createTexts(n) }] })],
  "evaluate writing-bench": [1000, "rows", createScoringCase("writing-bench")],
  "evaluate arena-hard": [1000, "rows", createScoringCase("arena-hard")],
  "evaluate novelty-bench": [1000, "rows", createScoringCase("novelty-bench")],
  "evaluate creative-writing": [1000, "pieces", createScoringCase("creative-writing", { path: "." })],
  readEvaluations: [500, "prompts", () => api.readEvaluations("runs/a")],
  compare: [500, "prompts", () => api.compare({ runs: ["runs/a", "runs/b"] })],
  exportModel: [10, "layers", () => api.exportModel({ model: "deep", format: "merged", output: "out" })],
  embed: [100, "texts", (n) => api.embed({ embedder, texts: createTexts(n) })],
  openEmbedder: [
    20,
    "calls",
    (n) => callConcurrently(n, api.openEmbedder({ embedder }), (resource) => resource.embed(createTexts(1))),
  ],
  score: [30, "answers", (n) => api.score({ quality, items: createItems(n) })],
  openScorer: [
    10,
    "calls",
    (n) => callConcurrently(n, api.openScorer({ quality }), (resource) => resource.score(createItems(1))),
  ],
  equivalent: [50, "pairs", (n) => api.equivalent({ prompt, equivalence, pairs: range(n).map(() => createTexts(2)) })],
  openPolicy: [10, "layers", () => api.openPolicy({ model: "deep" })],
  sftUpdate: [
    300,
    "tokens in a row",
    async (n) => api.sftUpdate(await openColdStartPolicy(), [createTrace(n)], OPTIMIZER_OPTIONS),
  ],
  grpoUpdate: [
    8,
    "samples",
    async (n) => api.grpoUpdate(await openColdStartPolicy(), [createSamples(n)], grpo, OPTIMIZER_OPTIONS),
  ],
  branch: [256, "candidates", (n) => api.branch(planner, { ...branching, branchFactor: n })],
  ngramSelector: [
    1000,
    "candidates",
    (n) => api.ngramSelector(createCandidates(n), createCandidates(8), { first: false }),
  ],
  diversityReward: [100, "answers", (n) => api.diversityReward(createGroup(n), reward)],
  advantagesOf: [50_000, "rewards", (n) => api.advantagesOf(range(n).map(random))],
};

/** Writes the cases' files at `scale` times their small size. */
async function writeInputs(directory, scale) {
  // Imported here, so that the measured child processes do not load the test helpers.
  const { createTinyConfig, getTinyRun, TINY_EXAMPLES, TINY_PROMPTS } = await import("../test/tiny-task.ts");
  const { writeTinyModel } = await import("../test/tiny-model.ts");
  const writeInput = (name, content) => {
    mkdirSync(dirname(join(directory, name)), { recursive: true });
    writeFileSync(join(directory, name), typeof content === "string" ? content : JSON.stringify(content));
  };
  const writeInputRows = (name, count, createRow) =>
    writeInput(
      name,
      range(count * scale)
        .map((i) => `${JSON.stringify(createRow(i))}\n`)
        .join(""),
    );
  const stories = range(5000 * scale).map(() => ({ prompt: createText(10), story: createText(100) }));
  const createGames = (uid) => [{ score: "A>B" }, { score: uid % 3 ? "A>B" : "B>A" }];
  const createPartition = (id) => range(10).map((i) => i % (1 + (id % 5)));
  const createPiece = (id) => [id, { results_by_modifier: { seed: { judge_scores: { Vivid: id % 20 } } } }];
  writeInput("stories.json", stories);
  writeInput("stories.csv", `prompt,story\n${stories.map(({ prompt, story }) => `${prompt},"${story}"\n`).join("")}`);
  writeInputRows("stories.jsonl", 5000, (i) => stories[i]);
  writeInputRows("few.jsonl", 30, (i) => stories[i]);
  writeInputRows("plans.jsonl", 300, (i) => TINY_EXAMPLES[i % TINY_EXAMPLES.length]);
  writeInputRows("prompts.jsonl", 4, (i) => ({ prompt: `${TINY_PROMPTS[i % 4]} ${i}` }));
  writeInputRows("answers.jsonl", 500, (i) => ({ prompt: `${i}`, answers: createTexts(8, 50) }));
  writeInputRows("writing-bench.json", 1000, (index) => ({ index, scores: { Vivid: [{ score: 1 + (index % 10) }] } }));
  writeInputRows("arena-hard.json", 1000, (uid) => ({ uid, category: "creative_writing", games: createGames(uid) }));
  writeInputRows("novelty-bench.json", 1000, (id) => ({
    id,
    generations: createTexts(10, 10),
    partition: createPartition(id),
  }));
  const tasks = Object.fromEntries(range(1000 * scale).map(createPiece));
  writeInput("creative-writing.json", { run: { test_model: "tiny", creative_tasks: { 1: tasks } } });
  writeInput("data/negative_criteria.txt", "Dull");
  writeInput(config, await createTinyConfig({ model: "cold", output: "out" }));
  cpSync(await getTinyRun(), join(directory, "cold"), { recursive: true });
  await writeTinyModel({
    directory: join(directory, "deep"),
    config: { num_hidden_layers: 10 * scale, intermediate_size: 512 },
  });
  const classifier = { architectures: ["LlamaForSequenceClassification"], num_labels: 1 };
  await writeTinyModel({ directory: join(directory, "reward"), config: classifier });
  for (const run of ["runs/a", "runs/b"]) {
    await api.evaluate({ benchmark: "custom", from: join(directory, "answers.jsonl"), output: join(directory, run) });
    writeInput(`${run}/run.json`, readFileSync(join(directory, "cold/run.json"), "utf8"));
    writeInputRows(`${run}/rl/metrics.jsonl`, 3000, (i) => ({ step: i + 1, reward: random(), quality: random() }));
  }
}

/** The mock server's reply, as a teacher, a judge or a writer. */
function createMockReply({ body, prompt }) {
  const tags = body.response_format?.json_schema.schema.required;
  if (tags) return JSON.stringify(Object.fromEntries(tags.map((tag) => [tag, `The ${tag} is ${createText(5)}`])));
  return prompt.includes("Score: N") ? "Score: 7" : `I think of ${createText(10)}`;
}

/** Makes a process write its CPU time and peak memory to file descriptor 3 on exit. Linux only: `maxRSS` would start from the parent's. */
const EXIT_REPORTER_URL = `data:text/javascript,import fs from "node:fs"; process.on("exit", () => {
  const { user, system } = process.cpuUsage(globalThis.before);
  const kilobytes = parseInt(fs.readFileSync("/proc/self/status", "utf8").split("VmHWM:")[1]);
  fs.writeSync(3, JSON.stringify([(user + system) / 1e6, kilobytes * 1.024e-3])); })`;

/** Returns CPU seconds and peak megabytes. */
async function measureCase(name, scale, cwd) {
  rmSync(join(cwd, "out"), { recursive: true, force: true });
  const [size, , formatArguments] = CASES[name];
  const [, command] = name.match(/^dpwriter (.*)/) ?? [];
  const line = command && `${command} ${formatArguments(size * scale)}`.trim();
  const args = line ? [join(ROOT, "src/cli/main.ts"), ...line.split(" ")] : [import.meta.filename, "--call", name];
  const options = { cwd, env: { ...env, FACTOR: scale }, stdio: Array(4).fill("pipe") };
  const child = spawn(process.execPath, ["--import", EXIT_REPORTER_URL, ...args], options);
  child.stdout.on("data", async (data) => {
    const [, origin, token] = `${data}`.match(/studio is at (\S+)\/#token=(\S+)/) ?? [];
    if (!origin) return;
    await (await fetch(`${origin}/api/runs/a`, { headers: { authorization: `Bearer ${token}` } })).json();
    child.kill("SIGINT");
  });
  const [[code], errors, report] = await Promise.all([once(child, "close"), text(child.stderr), text(child.stdio[3])]);
  if (code !== 0) throw new Error(`${name} failed:\n${errors.slice(-2000)}`);
  return JSON.parse(report);
}

async function main() {
  const covered = Object.keys(CASES).map((name) => name.split(" ")[0]);
  const missing = Object.keys(api).filter((name) => /^[a-z]/.test(name) && !covered.includes(name));
  if (missing.length > 0) throw new Error(`No case for ${missing.join(", ")}`);
  const names = Object.keys(CASES).filter((name) => flags.only?.split(",").includes(name) ?? true);
  if (names.length === 0) throw new Error(`--only takes ${Object.keys(CASES).join(", ")}`);

  const { startMockServer } = await import("../test/clients/openai/mock-server.ts");
  using temporary = mkdtempDisposableSync(join(tmpdir(), "dpwriter-scale-"));
  await using server = makeDisposable(await startMockServer(createMockReply));
  Object.assign(env, { MOCK: server.url, DPWRITER_THREADS: 1, HF_HUB_OFFLINE: 1 });
  env.DPWRITER_KERNELS ??= "prebuilt";
  for (const scale of [1, 10]) await writeInputs(join(temporary.path, `${scale}`), scale);
  console.log("| Case | Small input | CPU s | × 10 | Growth | Peak MB | × 10 |\n|---|---|--:|--:|--:|--:|--:|");
  for (const name of names) {
    const [size, unit] = CASES[name];
    const [cpu, memory] = await measureCase(name, 1, join(temporary.path, "1"));
    const [largeCpu, largeMemory] = size ? await measureCase(name, 10, join(temporary.path, "10")) : [];
    const times = [cpu.toFixed(2), largeCpu?.toFixed(2), size ? (largeCpu / cpu).toFixed(1) : ""];
    const cells = [`\`${name}\``, size ? `${size} ${unit}` : "", ...times, memory.toFixed(), largeMemory?.toFixed()];
    console.log(`| ${cells.join(" | ")} |`);
  }
}

if (flags.call) {
  const [size, , call] = CASES[flags.call];
  globalThis.before = process.cpuUsage();
  await call(size * env.FACTOR);
} else await main();
