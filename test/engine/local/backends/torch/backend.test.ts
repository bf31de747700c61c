// Behaviour specific to this back end. In 16 bits on a GPU, these reach flash attention and CUDA graphs.
import { beforeAll, describe, expect, onTestFinished, test, vi } from "vitest";
import * as aten from "../../../../../src/engine/local/backends/torch/runtime/aten.ts";
import { CudaGraph } from "../../../../../src/engine/local/backends/torch/runtime/cuda-graph.ts";
import { withScope } from "../../../../../src/engine/local/backends/torch/runtime/scope.ts";
import { Allocation } from "../../../../../src/engine/local/backends/torch/runtime/tensor.ts";
import { openLocalEngine } from "../../../../../src/engine/local/engine.ts";
import { sftUpdate } from "../../../../../src/train/sft.ts";
import { range } from "../../../../../src/util/numbers.ts";
import { expectError } from "../../../../expect-error.ts";
import {
  createRandomTokens,
  createSequence,
  createTinyFiles,
  DEVICE,
  type Files,
  FULL,
  flattenRows,
  getMaxLogprobDifference,
  getRelativeError,
  LORA,
  openTestEngine,
  openTestPolicy,
  readGradients,
  readPolicyWeights,
  STEP,
  saveToTemporaryDirectory,
} from "../../helpers.ts";

let files: Files;
beforeAll(async () => {
  const config = { model_type: "qwen3", num_attention_heads: 4, num_key_value_heads: 2, head_dim: 128 };
  files = await createTinyFiles({ config });
});

const GGML = { device: "cpu", backend: "ggml" };
const createGroup = (promptLength, seed) =>
  range(4).map((i) =>
    createSequence(createRandomTokens(promptLength, seed), [...createRandomTokens(20 + 7 * i, `${seed} ${i}`), 259]),
  );
const BATCH = [...createGroup(150, 1), ...createGroup(70, 2), createSequence([1], createRandomTokens(9))];
const REQUEST = { prefix: createRandomTokens(40), seeds: range(3), maxTokens: 8, stops: [], temperature: 1 };
const flatten = (tensors) => flattenRows(Object.values(tensors));

describe.each([LORA, FULL])("$mode", (tuning) => {
  test.each([
    ["ggml", GGML, {}],
    ["libtorch", {}, GGML],
  ])("a checkpoint from %s resumes and samples on the other back end", async (_, writer, reader) => {
    const original = await openTestPolicy(files, { tuning }, writer);
    await sftUpdate(original, BATCH, STEP);
    const resumed = await openTestPolicy(
      files,
      { tuning, checkpoint: await saveToTemporaryDirectory(original), resume: true },
      reader,
    );
    expect(await readPolicyWeights(resumed)).toEqual(await readPolicyWeights(original));
    const results = [];
    for (const policy of [original, resumed]) {
      await sftUpdate(policy, BATCH, STEP);
      const [samples] = await policy.sample([REQUEST]);
      results.push({
        logprobs: flattenRows(await policy.logprobs(BATCH)),
        tokens: samples.map(({ tokens }) => tokens),
      });
    }
    expect(getRelativeError(results[1].logprobs, results[0].logprobs)).toBeLessThan(1e-4);
    expect(results[1].tokens).toEqual(results[0].tokens);
  });

  // Groups that share a micro-batch, then prefixes with a pass of their own, then some of the layers recomputed.
  test.each([{}, { packTokens: 64 }, { packTokens: 64, keptTokens: 120 }])(
    "gradients with %j equal ggml's",
    async (sizes) => {
      async function computeGradient(setup) {
        const policy = await openTestPolicy(files, { tuning }, setup);
        await policy.backward(BATCH, (sequence, index) => Math.cos(sequence + index));
        return flatten(await readGradients(policy));
      }
      const expected = await computeGradient(GGML);
      expect(getRelativeError(await computeGradient({ sizes }), expected)).toBeLessThan(1e-4);
      expect(getRelativeError(await computeGradient({ sizes, precision: "f16" }), expected)).toBeLessThan(0.01);
    },
  );

  test("no tensor outlives its policy, also after aborts and errors", async () => {
    const liveCount = Allocation.liveCount;
    const policy = await openTestPolicy(
      files,
      { tuning, reference: {} },
      { sizes: { packTokens: 64, keptTokens: 120 } },
    );
    const controller = new AbortController();
    const abort = () => controller.abort() ?? 1;
    await expect(policy.backward(BATCH, abort, { signal: controller.signal })).rejects.toThrow("aborted");
    await expect(policy.backward(BATCH, () => JSON.parse("{"))).rejects.toThrow(SyntaxError);
    await sftUpdate(policy, BATCH, STEP);
    await policy.sample([REQUEST, { ...REQUEST, topP: 0.9 }]);
    await policy.logprobs(BATCH, { under: "reference" });
    await policy.close();
    expect(Allocation.liveCount).toBe(liveCount);
  });
});

test("an offloaded optimizer takes the same steps, and resumes", async () => {
  async function train(offloadOptimizer) {
    let checkpoint: string | undefined;
    for (const _ of range(2)) {
      const policy = await openTestPolicy(
        files,
        { tuning: FULL, checkpoint, resume: true },
        { sizes: { offloadOptimizer } },
      );
      await sftUpdate(policy, BATCH, { ...STEP, epsilon: 1e-3 });
      checkpoint = await saveToTemporaryDirectory(policy);
    }
    return flatten(await readPolicyWeights(await openTestPolicy(files, { tuning: FULL, checkpoint })));
  }
  expect(getRelativeError(await train(true), await train(false))).toBeLessThan(1e-5);
});

test.each([65_536, 1200])(
  "long branches agree with the trainer in f16, in a cache of %i tokens",
  async (cacheTokens) => {
    const policy = await openTestPolicy(
      files,
      {},
      { precision: "f16", sizes: { cacheTokens, maxLanes: 64, packTokens: 256 } },
    );
    const first = { ...REQUEST, prefix: createRandomTokens(300), seeds: range(40), maxTokens: 6 };
    const [parents] = await policy.sample([first]);
    expect(await getMaxLogprobDifference(policy, first, parents)).toBeLessThan(0.02);
    const requests = [
      [530, 1],
      [520, 1],
      [20, 2],
    ].map(([maxTokens, count], i) => ({
      ...REQUEST,
      maxTokens,
      seeds: range(count),
      prefix: [...first.prefix, ...parents[i].tokens, 259],
    }));
    for (const [i, children] of (await policy.sample(requests)).entries()) {
      expect(children.map(({ tokens }) => tokens.length)).toEqual(requests[i].seeds.map(() => requests[i].maxTokens));
      expect(await getMaxLogprobDifference(policy, requests[i], children)).toBeLessThan(0.02);
    }
  },
);

test("preempted sequences continue with the same tokens as without preemption", async () => {
  const request = { ...REQUEST, seeds: range(3), maxTokens: 300 };
  const largeCache = await openTestPolicy(files);
  const smallCache = await openTestPolicy(files, {}, { sizes: { cacheTokens: 850 } });
  const [[expected], [actual]] = [await largeCache.sample([request]), await smallCache.sample([request])];
  expect(actual.map(({ tokens }) => tokens)).toEqual(expected.map(({ tokens }) => tokens));
  const [largeCacheCount, smallCacheCount] = [largeCache, smallCache].map(
    ({ parts }) => parts.sampler.runner.computedTokenCount,
  );
  expect(smallCacheCount).toBeGreaterThan(largeCacheCount);
});

test("a training pass takes the memory of another model's idle cache", async () => {
  const judge = await openTestPolicy(files);
  const policy = await openTestPolicy(files);
  const { runner } = judge.parts.sampler;
  const [expected] = await judge.sample([REQUEST]);
  expect(runner.pool.slotCount).toBeGreaterThan(0);
  await policy.backward(BATCH, () => -1);
  expect(runner.pool.slotCount).toBe(0);
  expect(await judge.sample([REQUEST])).toEqual([expected]);
});

test("running out of memory is an error that says what to do, and sampling continues", async () => {
  const policy = await openTestPolicy(files, {}, { precision: "f16" });
  const { device } = policy.parts.adaptedModel.model;
  const replay = vi.spyOn(CudaGraph.prototype, "replay");
  onTestFinished(() => replay.mockRestore());
  let tokenCount = 0;
  const onToken = () => {
    if (++tokenCount !== 10) return;
    expect(() => withScope(() => void aten.empty(device, "f32", [2 ** 46]))).toThrow(
      /out of memory.*Lower local.memory/,
    );
  };
  const request = { ...REQUEST, seeds: [0], maxTokens: 20 };
  expect(
    await getMaxLogprobDifference(policy, request, (await policy.sample([{ ...request, onToken }]))[0]),
  ).toBeLessThan(0.02);
  // Of 19 decode steps, the first captures a graph, and so does the one after the failure, which released its memory.
  expect(replay).toHaveBeenCalledTimes(DEVICE === "cpu" ? 0 : 17);
});

test("a device that is missing or that the back end lacks is an error, never the CPU", async () => {
  const open = (settings) => openLocalEngine({ precision: "auto", ...settings });
  await expectError(open({ device: "cuda:99" }), "ERR_NOT_FOUND", "cuda:99");
  await expectError(open({ device: "cuda", backend: "ggml" }), "ERR_INVALID_SETTING", "backend=ggml", "device=cuda");
  await expectError(open({ device: "vulkan", backend: "torch" }), "ERR_INVALID_SETTING", "=torch", "device=vulkan");
  expect((await openTestEngine()).backend.device.kind).toBe(DEVICE.split(":")[0]);
});
