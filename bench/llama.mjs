// The rollout on llama.cpp's server: node llama.mjs WORKLOAD_JSON. It has a slot for each candidate, and its prompt cache.
import { spawn } from "node:child_process";
import { setTimeout } from "node:timers/promises";
import { loadTokenizer } from "../src/model/tokenizer/tokenizer.ts";
import { range } from "../src/util/numbers.ts";
import { generateRolloutGroup } from "./branching.mjs";
import { watchMemory } from "./process.mjs";
import { createTokens } from "./workloads.mjs";

const workload = JSON.parse(process.argv[2]);
const origin = "http://127.0.0.1:18473";
const args = [
  "-m",
  workload.gguf,
  "--host",
  "127.0.0.1",
  "--port",
  new URL(origin).port,
  "-t",
  workload.threads,
  "-np",
  32,
  ...workload.serverArgs,
];
// The server fails a reply that is not valid UTF-8, so tokens that hold part of a character are banned.
const tokenizer = await loadTokenizer(workload.model);
const bannedTokenBiases = range(tokenizer.size).flatMap((id) =>
  tokenizer.decode([id]).includes("\ufffd") ? [[id, false]] : [],
);
const server = spawn(workload.server, args.map(String), { stdio: "ignore" });
const getPeakMemory = watchMemory(server);

/** One request for each parent, so that its prefix is computed once for all its children. */
async function complete({ prefix, seeds, maxTokens }) {
  const sampling = {
    temperature: 1,
    samplers: ["temperature"],
    seed: seeds[0],
    ignore_eos: true,
    logit_bias: bannedTokenBiases,
  };
  const body = {
    prompt: prefix,
    n_cmpl: seeds.length,
    n_predict: maxTokens,
    cache_prompt: true,
    return_tokens: true,
    ...sampling,
  };
  const response = await fetch(`${origin}/completion`, { method: "POST", body: JSON.stringify(body) });
  if (!response.ok) throw new Error(await response.text());
  const results = [await response.json()].flat();
  if (results.some((result) => result.tokens.length !== maxTokens)) throw new Error("The server stopped early");
  return results.map((result) => ({ tokens: result.tokens, logprobs: [] }));
}

try {
  while (!(await fetch(`${origin}/health`).catch(() => undefined))?.ok) {
    if (server.exitCode !== null) throw new Error("llama-server did not start");
    await setTimeout(100);
  }
  const start = performance.now();
  await generateRolloutGroup(
    { sample: (requests) => Promise.all(requests.map(complete)) },
    createTokens(workload.promptTokens),
    workload,
  );
  console.log(JSON.stringify({ seconds: (performance.now() - start) / 1000, memory: getPeakMemory() }));
} finally {
  server.kill("SIGKILL");
}
