// Measures the client's CPU time and memory for an RL step of the paper's size, against a simulated server process.
// Usage: node bench/cluster.mjs [prompts]
import { fork } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { monitorEventLoopDelay } from "node:perf_hooks";
import { setTimeout as sleep } from "node:timers/promises";

const TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct";
const DATA = join(import.meta.dirname, "../data/starter/cold-start.jsonl");
const PROMPTS = join(import.meta.dirname, "../data/starter/rl-prompts.jsonl");
const RESPONSE_TOKENS = 3072;
const ASPECT_TOKENS = 64;
const REASONING_TOKENS = 700;
const STEPS = 2;

/**
 * The simulated server samples short token spans from the starter set's answers in the prompt's language, so drafts
 * partly overlap. Every draft reaches its token limit.
 */
async function runServer() {
  const { startSimulator } = await import("../test/engine/tinker/simulator.js");
  const { detectLanguage } = await import("../src/method/text.ts");
  const { resolveModel } = await import("../src/model/hub/resolve.ts");
  const { loadTokenizer } = await import("../src/model/tokenizer/tokenizer.ts");
  const tokenizer = await loadTokenizer((await resolveModel(TOKENIZER, { withWeights: false })).directory);
  const rows = readFileSync(DATA, "utf8").trim().split("\n");
  const answers = rows.map((row) => JSON.parse(row).answer);
  const buildCorpus = (language) =>
    tokenizer.encode(answers.filter((text) => detectLanguage(text) === language).join("\n\n"));
  const corpora = { en: buildCorpus("en"), zh: buildCorpus("zh") };
  function sampleSpans(corpus, length) {
    const tokens = [];
    while (tokens.length < length) {
      const start = Math.floor(Math.random() * (corpus.length - 8));
      tokens.push(...corpus.slice(start, start + 8));
    }
    return tokens.slice(0, length);
  }
  function write({ prompt, sampling_params: { stop, max_tokens } }) {
    const corpus =
      corpora[/\p{Script=Han}/u.test(tokenizer.decode(prompt.chunks[0].tokens.slice(0, 64))) ? "zh" : "en"];
    if (typeof stop[0] === "string") return [...sampleSpans(corpus, ASPECT_TOKENS), ...tokenizer.encode(stop[0])];
    const reasoningTokens = [...sampleSpans(corpus, REASONING_TOKENS), ...tokenizer.encode("\n</think>\n\n")];
    return [...reasoningTokens, ...sampleSpans(corpus, max_tokens - reasoningTokens.length - 1), stop[0]];
  }
  // Far shorter than a cluster's delays: waiting uses no CPU time, but replies must arrive out of order.
  function delay(path, request) {
    const meanDelayMs = { asample: request.sampling_params?.max_tokens, forward_backward: 800 }[path] ?? 100;
    return meanDelayMs * (0.5 + Math.random());
  }
  const { url } = await startSimulator({ model: TOKENIZER, write, delay, record: false });
  process.on("disconnect", () => process.exit()).send(url);
}

async function measureSteps(prompts) {
  const server = fork(import.meta.filename, { execArgv: [] });
  const [url] = await once(server, "message");
  const { run } = await import("../src/pipeline/run.ts");
  const output = mkdtempSync(join(tmpdir(), "dpwriter-"));
  const config = {
    model: TOKENIZER,
    output,
    engine: "tinker",
    tinker: { url, server: "skyrl-megatron" },
    limits: { responseTokens: RESPONSE_TOKENS },
    sft: { data: DATA, steps: 1 },
    rl: {
      prompts: join(output, ".prompts.jsonl"),
      steps: STEPS,
      promptsPerStep: prompts,
      promptsPerUpdate: Math.ceil(prompts / 4),
      groupSize: 8,
      branching: { branchFactor: 32 },
      reward: { calibrate: false, semanticWeight: 0 },
    },
  };
  writeFileSync(config.rl.prompts, readFileSync(PROMPTS, "utf8").split("\n").slice(0, prompts).join("\n"));

  const eventLoopDelay = monitorEventLoopDelay({ resolution: 100 });
  let previousCpuUsage;
  let previousTime;
  function onProgress({ task, done, metrics }) {
    if (task !== "RL") return;
    const { user, system } = process.cpuUsage(previousCpuUsage);
    const measurements = {
      step: done,
      cpuSeconds: (user + system) / 1e6,
      wallSeconds: (performance.now() - previousTime) / 1000,
      longestStallSeconds: eventLoopDelay.max / 1e9,
      peakMegabytes: process.resourceUsage().maxRSS / 1024,
      wellFormed: metrics.well_formed,
    };
    if (done > 0)
      console.log(JSON.stringify(measurements, (_, value) => (value.toFixed ? Number(value.toFixed(2)) : value)));
    previousCpuUsage = process.cpuUsage();
    previousTime = performance.now();
    eventLoopDelay.enable();
    eventLoopDelay.reset();
  }
  try {
    await run({ config, onProgress, quality: ({ answer }) => sleep(50, 8 + (answer.length % 9)) });
  } finally {
    server.disconnect();
    rmSync(output, { recursive: true });
  }
}

await (process.send ? runServer() : measureSteps(Number(process.argv[2] ?? 128)));
