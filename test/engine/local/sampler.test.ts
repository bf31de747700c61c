import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import * as fc from "fast-check";
import { beforeAll, expect, test } from "vitest";
import type { Continuation, Policy, SampleRequest } from "../../../src/engine/types.ts";
import { range, sum } from "../../../src/util/numbers.ts";
import { createRandom, type Random } from "../../../src/util/random.ts";
import {
  createRandomTokens,
  createSequence,
  createTinyFiles,
  DEVICE,
  type Files,
  flattenRows,
  getMaxLogprobDifference,
  openTestPolicy,
  USES_TORCH,
} from "./helpers.ts";
import { openReferencePolicy } from "./reference.ts";

let files: Files;
beforeAll(async () => {
  files = await createTinyFiles({ config: { num_attention_heads: 4, num_key_value_heads: 2, head_dim: 16 } });
});

const createRequest = (overrides: Partial<SampleRequest> = {}): SampleRequest => ({
  prefix: createRandomTokens(20),
  seeds: [1],
  maxTokens: 8,
  stops: [],
  temperature: 1,
  ...overrides,
});

test.each([
  ["llama", "lora", {}, 1e-4],
  ["llama", "lora", { sizes: { merges: false } }, 1e-4],
  ["llama-tied", "full", {}, 1e-4],
  ["qwen2", "lora", {}, 1e-4],
  ["qwen3", "lora", {}, 1e-4],
  ["qwen3", "lora", { precision: "f16" }, 0.03],
  ["qwen3", "full", { precision: "bf16" }, 0.2],
  ["qwen3", "lora", { quantize: "q4" }, 0.3],
] as const)("sampler and trainer agree on %s, %s, %j", async (name, mode, setup, tolerance) => {
  const { policy, batch } = await openReferencePolicy(name, mode, setup);
  const request = createRequest({ prefix: batch[0].tokens, seeds: range(5), temperature: 0.8 });
  expect(await getMaxLogprobDifference(policy, request, (await policy.sample([request]))[0])).toBeLessThan(tolerance);
});

test("the ratio starts at 1 under top-p, and generation_config.json changes nothing", async () => {
  const request = createRequest({ seeds: range(4), temperature: 0.6, topP: 0.8 });
  const other = await createTinyFiles();
  const [plain] = await (await openTestPolicy(other)).sample([request]);
  await writeFile(join(other.directory, "generation_config.json"), '{"repetition_penalty": 2, "top_k": 1}');
  const policy = await openTestPolicy(other);
  expect(await policy.sample([request])).toEqual([plain]);
  expect(await getMaxLogprobDifference(policy, request, plain)).toBeLessThan(1e-4);
});

test("32 branches differ, repeat in a rerun, and do not depend on the batch", async () => {
  const request = createRequest({ seeds: range(32), maxTokens: 5 });
  const [branches] = await (await openTestPolicy(files)).sample([request]);
  expect(new Set(branches.map(({ tokens }) => `${tokens}`)).size).toBe(32);
  const policy = await openTestPolicy(files);
  expect(await policy.sample([request])).toEqual([branches]);
  for (const seed of [0, 5, 18, 31]) {
    await policy.parts.sampler.reset();
    const [[alone]] = await policy.sample([{ ...request, seeds: [seed] }]);
    expect(alone.tokens).toEqual(branches[seed].tokens);
  }
});

test("a prefix is computed once, for its branches and for theirs", async () => {
  const policy = await openTestPolicy(files);
  const { sampler } = policy.parts;
  const request = createRequest({ prefix: createRandomTokens(600), seeds: range(16), maxTokens: 6 });
  const [parents] = await policy.sample([request]);
  // On ggml, each further KV slot of four sequences runs the prefix's last token again.
  expect(sampler.runner.computedTokenCount).toBe(600 + (USES_TORCH ? 0 : 3) + 16 * 5);

  sampler.runner.computedTokenCount = 0;
  const next = [1, 2, 7, 12].map((i) => ({
    ...request,
    prefix: [...request.prefix, ...parents[i].tokens, 9, 9],
    seeds: range(4),
  }));
  const children = await policy.sample(next);
  expect(sampler.runner.computedTokenCount).toBe(4 * 3 + 16 * 5);
  expect(await getMaxLogprobDifference(policy, next[2], children[2])).toBeLessThan(1e-4);
});

test("greedy decoding takes the most probable token, and top-k one of the k most probable", async () => {
  const policy = await openTestPolicy(files);
  const request = createRequest({ maxTokens: 1, seeds: range(40) });
  const logprobs = flattenRows(
    await policy.logprobs(range(files.tokenizer.size).map((id) => createSequence(request.prefix, [id]))),
  );
  const ranked = range(logprobs.length).sort((a, b) => logprobs[b] - logprobs[a]);
  const results = await policy.sample([
    { ...request, temperature: 0 },
    { ...request, topK: 3 },
  ]);
  const sampledIds = results.map((samples) => new Set(samples.map(({ tokens }) => tokens[0])));
  expect(sampledIds).toEqual([new Set(ranked.slice(0, 1)), new Set(ranked.slice(0, 3))]);
});

test("a continuation ends at a stop id, at the token that completes a stop text, or at its limit", async () => {
  const policy = await openTestPolicy(files);
  const request = createRequest({ maxTokens: 24 });
  const streamed = [];
  const [[unstopped]] = await policy.sample([{ ...request, onToken: (_, token) => streamed.push(token) }]);
  expect(unstopped).toMatchObject({ stop: "length", tokens: streamed });
  expect(streamed).toHaveLength(24);

  const stopIndex = unstopped.tokens.findIndex((token, i) => i > 2 && token < 128 && unstopped.tokens[i - 1] < 128);
  const text = files.tokenizer.decode(unstopped.tokens.slice(stopIndex - 1, stopIndex + 1));
  const [[byId], [byText]] = await policy.sample([
    { ...request, stops: [unstopped.tokens[9], unstopped.tokens[2]], maxTokens: 3 },
    { ...request, stopTexts: ["never", text] },
  ]);
  expect(byId).toMatchObject({ stop: "stop", tokens: unstopped.tokens.slice(0, 3) });
  expect(byText).toMatchObject({ stop: "stop", tokens: unstopped.tokens.slice(0, stopIndex + 1) });
});

test("a continuation ends at the context length", async () => {
  const policy = await openTestPolicy(await createTinyFiles({ config: { max_position_embeddings: 24 } }));
  const [[{ tokens, stop }]] = await policy.sample([createRequest({ maxTokens: Number.POSITIVE_INFINITY })]);
  expect([tokens.length, stop]).toEqual([4, "length"]);
});

test("a KV slot whose first sequence finishes last is preserved when the cache grows", async () => {
  const policy = await openTestPolicy(files, {}, { sizes: { maxLanes: 1, cacheTokens: 32 } });
  const request = createRequest({ prefix: createRandomTokens(23), seeds: range(4) });
  const [unstopped] = await (await openTestPolicy(files)).sample([request]);
  const stops = unstopped.slice(1).map(({ tokens }) => tokens[0]);
  const [actual] = await policy.sample([{ ...request, stops }]);
  expect(actual.map(({ tokens }) => tokens)).toEqual([unstopped[0].tokens, ...stops.map((token) => [token])]);
});

test("a caller may mutate its arrays after the call", async () => {
  const policy = await openTestPolicy(files);
  const prefix = createRandomTokens(20);
  const [[{ tokens }]] = await policy.sample([createRequest({ prefix })]);
  tokens.fill(7);
  for (const next of [[...prefix, ...tokens], prefix]) {
    if (next === prefix) prefix.fill(5);
    const request = createRequest({ prefix: next });
    expect(await getMaxLogprobDifference(policy, request, (await policy.sample([request]))[0])).toBeLessThan(1e-4);
    await policy.sample([createRequest({ prefix })]);
  }
});

test("a callback that throws fails only its own call", async () => {
  const policy = await openTestPolicy(files);
  const onToken = () => expect.unreachable("broken callback");
  const results = await Promise.allSettled([
    policy.sample([createRequest({ onToken })]),
    policy.sample([createRequest()]),
  ]);
  expect(results.map(({ status }) => status)).toEqual(["rejected", "fulfilled"]);
});

test("closing fails the calls that are running", { timeout: 30_000 }, async () => {
  const policy = await openTestPolicy(files);
  const call = policy.sample([createRequest({ maxTokens: 500, onToken: () => void policy.close() })]);
  await expect(call).rejects.toThrow("closed");
});

test("an abort at any event loop turn of the first call leaves the sampler consistent", async () => {
  const policy = await openTestPolicy(files);
  for (const turns of range(6)) {
    await policy.parts.sampler.reset();
    const controller = new AbortController();
    const aborted = expect(policy.sample([createRequest({ maxTokens: 900 })], controller.signal)).rejects.toThrow(
      "test abort",
    );
    for (const _ of range(turns)) await new Promise(setImmediate);
    controller.abort(new Error("test abort"));
    const request = createRequest({ maxTokens: 2 });
    const [, [actual]] = await Promise.all([aborted, policy.sample([request])]);
    expect(await getMaxLogprobDifference(policy, request, actual)).toBeLessThan(1e-4);
  }
});

/** Makes sequential calls whose prefixes extend, repeat or truncate any earlier result. Some are aborted. */
async function runRandomCalls(policy: Policy, random: Random, knownSequences: number[][]) {
  const getRandomInteger = (limit: number) => Math.floor(random() * limit);
  const pick = <T>(items: T[]) => items[getRandomInteger(items.length)];
  const finished: [SampleRequest, Continuation[]][] = [];
  for (const _ of range(3)) {
    const controller = new AbortController();
    let tokensUntilAbort = random() < 0.25 ? getRandomInteger(12) : Number.POSITIVE_INFINITY;
    const requests = range(1 + getRandomInteger(3)).map(() => {
      const start = pick(knownSequences.slice(-pick([3, 100])));
      const kept = random() < 0.3 ? start.slice(0, 1 + getRandomInteger(start.length)) : start;
      // A high `maxTokens` takes a KV slot for one sequence; many stop ids end it early.
      const [maxTokens, stops] = pick<[number, number]>([
        [1, 0],
        [5, 0],
        [12, 40],
        [200, 70],
      ]);
      return createRequest({
        prefix: [...kept, ...createRandomTokens(pick([0, 0, 2, 30]), random())],
        seeds: range(1 + getRandomInteger(6), getRandomInteger(1000)),
        temperature: pick([1, 0.7]),
        maxTokens,
        stops: range(stops),
        onToken: () => tokensUntilAbort-- <= 0 && controller.abort(),
      });
    });
    const results = await policy.sample(requests, controller.signal).catch((error) => {
      expect(error).toBe(controller.signal.reason);
      return [];
    });
    for (const [i, continuations] of results.entries()) {
      finished.push([requests[i], continuations]);
      knownSequences.push([...requests[i].prefix, ...pick(continuations).tokens]);
    }
  }
  return finished;
}

test("overlapping calls, follow-ups and aborts under any cache limits agree with the trainer", async () => {
  const limits = fc.record({ maxLanes: fc.constantFrom(1, 2, 3, 32), cacheTokens: fc.constantFrom(1, 200, 700, 1e5) });
  const property = fc.asyncProperty(fc.nat(), limits, async (seed, sizes) => {
    const policy = await openTestPolicy(files, {}, { sizes });
    const knownSequences = [
      createRandomTokens(1),
      createRandomTokens(27, seed),
      createRandomTokens(seed % 8 ? 60 : 530, seed),
    ];
    const finished = (
      await Promise.all(range(3).map((i) => runRandomCalls(policy, createRandom(seed, i), knownSequences)))
    ).flat();
    for (const [request, continuations] of finished) {
      expect(continuations).toHaveLength(request.seeds.length);
      for (const { tokens, stop } of continuations) {
        expect(sum(tokens.map((token) => Number(request.stops.includes(token))))).toBe(stop === "stop" ? 1 : 0);
        expect(stop === "stop" ? request.stops : [request.maxTokens]).toContain(
          stop === "stop" ? tokens.at(-1) : tokens.length,
        );
      }
      expect(await getMaxLogprobDifference(policy, request, continuations)).toBeLessThan(1e-4);
    }
    await policy.close();
  });
  const numRuns = Number(process.env.DPWRITER_TEST_RUNS ?? (DEVICE === "vulkan" ? 2 : 10));
  await fc.assert(property, { seed: 7, numRuns, endOnFailure: true });
});
