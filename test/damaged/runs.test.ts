import { cpSync, mkdirSync, readFileSync, renameSync, rmSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, test, vi } from "vitest";
import { openResponseCache } from "../../src/clients/response-cache.ts";
import { findCheckpoint } from "../../src/model/checkpoint/metadata.ts";
import { readTree, writeTree } from "../../src/model/hub/cache.ts";
import { loadConfig } from "../../src/pipeline/config/load.ts";
import { run } from "../../src/pipeline/run.ts";
import { readRollouts } from "../../src/run/rollout-log.ts";
import { computeGroupMetrics } from "../../src/train/held-out.ts";
import { createTestDirectory, expectInputError } from "../model/scratch.ts";
import { createRlConfig } from "../train/helpers.ts";
import { expectResultOrInputError } from "./damage.ts";

let config: Awaited<ReturnType<typeof createRlConfig>>;
beforeAll(async () => {
  const branching = { branchFactor: 2 };
  config = await createRlConfig({ steps: 1, promptsPerStep: 1, groupSize: 2, branching, reward: { calibrate: true } });
  await run({ config });
});

/** Trains one more step, in a copy inside the run directory, so that the copy's paths start with the run's. */
async function resume() {
  const output = join(config.output, "copy");
  rmSync(output, { recursive: true, force: true });
  const copy = createTestDirectory();
  cpSync(config.output, copy, { recursive: true });
  renameSync(copy, output);
  await run({ config: { ...config, output }, overrides: ["rl.steps=2"] });
}

test.each([
  "run.json",
  "rl/stage.json",
  "rl/calibration.json",
  "rl/metrics.jsonl",
  "rl/step-000001/checkpoint.json",
  "rl/step-000001/weights.safetensors",
  "rl/step-000001/optimizer.safetensors",
])("a run with a damaged %s resumes, or names the file", (name) =>
  expectResultOrInputError(config.output, name, 3, resume),
);

test("a damaged config.yaml is read or named", () =>
  expectResultOrInputError(config.output, "config.yaml", 30, () => loadConfig(join(config.output, "config.yaml"))));

test("damaged rollouts are named, or can be measured and shown", () =>
  expectResultOrInputError(config.output, "rl/rollouts/step-000001.jsonl", 200, async () => {
    for (const group of await readRollouts(join(config.output, "rl"), 1)) {
      computeGroupMetrics(group);
      for (const { kept, candidates } of group.rounds) for (const i of kept) expect(candidates[i].text).toBeDefined();
    }
  }));

test("a checkpoint under another step's name is rejected, and a directory that only looks like one is ignored", async () => {
  const directory = createTestDirectory();
  const saved = join(config.output, "rl/step-000001");
  cpSync(saved, join(directory, "step-000001"), { recursive: true });
  mkdirSync(join(directory, "step-7"));
  expect((await findCheckpoint(directory)).directory).toBe(join(directory, "step-000001"));
  cpSync(saved, join(directory, "step-000002"), { recursive: true });
  await expectInputError(findCheckpoint(directory), /step-000002.checkpoint.json: .*step.* 1\b/);
});

test("a damaged reply cache is named, or keeps the intact replies and accepts new ones", async () => {
  const file = join(createTestDirectory(), "replies.jsonl");
  const replies = { a: { text: "Rain é\n", stop: "stop" }, b: { text: "Sun", stop: "length" } } as const;
  const first = await openResponseCache(file);
  for (const [key, reply] of Object.entries(replies)) first.put(key, reply);
  first.close();
  const intactLines = readFileSync(file, "utf8").split("\n").slice(1);
  await expectResultOrInputError(join(file, ".."), "replies.jsonl", 200, async () => {
    const cache = await openResponseCache(file);
    const lines = readFileSync(file, "utf8").split("\n");
    for (const [index, [key, reply]] of Object.entries(replies).entries()) {
      // A damaged line is a cache miss, and never another reply.
      if (lines.includes(intactLines[index])) expect(cache.get(key)).toEqual(reply);
      else expect(cache.get(key)).toBeOneOf([reply, undefined]);
    }
    cache.put("c", replies.a);
    expect(cache.get("c")).toEqual(replies.a);
    cache.close();
  });
});

test("a damaged listing in the hub's cache counts as absent, or holds files with sizes", async () => {
  const directory = createTestDirectory();
  const repo = { type: "model", id: "acme/tiny" } as const;
  const commit = "a".repeat(40);
  vi.stubEnv("HF_HUB_CACHE", directory);
  await writeTree(repo, commit, new Map([["config.json", { size: 2, blob_id: commit }]]));
  expect((await readTree(repo, commit)).size).toBe(1);
  await expectResultOrInputError(directory, `models--acme--tiny/trees/${commit}.json`, 50, async () => {
    for (const [, { size }] of (await readTree(repo, commit)) ?? []) expect(size).toBeGreaterThanOrEqual(0);
  });
});
