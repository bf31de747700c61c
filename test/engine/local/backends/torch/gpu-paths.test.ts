// The code around the CUDA-only functions, on the CPU: batches padded to a graph's shape, graph reuse, and length buckets.
import { expect, test, vi } from "vitest";
import { attendPortably } from "../../../../../src/engine/local/backends/torch/attention/portable.ts";
import { createCausalSegments } from "../../../../../src/engine/local/backends/torch/attention/segments.ts";
import { passesFlashSelfTest } from "../../../../../src/engine/local/backends/torch/attention/self-test.ts";
import { TorchBackend } from "../../../../../src/engine/local/backends/torch/backend.ts";
import { withScope } from "../../../../../src/engine/local/backends/torch/runtime/scope.ts";
import { CPU } from "../../../../../src/engine/local/backends/torch/runtime/tensor.ts";
import { LocalEngine } from "../../../../../src/engine/local/engine.ts";
import { range } from "../../../../../src/util/numbers.ts";
import {
  createRandomTokens,
  createSequence,
  createTinyFiles,
  flattenRows,
  getMaxLogprobDifference,
  getRelativeError,
  openTestEngine,
  openTestPolicy,
  readGradients,
} from "../../helpers.ts";

const counts = vi.hoisted(() => ({ captures: 0, replays: 0, sequences: 0 }));
const faults = vi.hoisted(() => ({ ignoresKeyLengths: false }));

vi.mock("../../../../../src/engine/local/backends/torch/attention/flash.ts", () => ({
  attendWithFlash: (query, key, value, segments) =>
    attendPortably(
      query,
      key,
      value,
      faults.ignoresKeyLengths && segments.keyLengths ? { ...segments, keyLengths: { host: [19, 9, 0] } } : segments,
    ),
}));
vi.mock("../../../../../src/engine/local/backends/torch/attention/cudnn.ts", () => ({
  attendWithCudnn(query, key, value) {
    counts.sequences++;
    const offsets = [0, query.shape[0]];
    return attendPortably(query, key, value, createCausalSegments(CPU, offsets, offsets));
  },
}));
vi.mock("../../../../../src/engine/local/backends/torch/runtime/cuda-graph.ts", () => ({
  CudaGraph: class {
    isValid = true;
    constructor(_device, body) {
      counts.captures++;
      this.body = body;
      withScope(body);
    }
    replay() {
      counts.replays++;
      withScope(this.body);
    }
    free() {}
  },
}));

async function openPolicies() {
  const files = await createTinyFiles({
    config: { model_type: "qwen3", num_attention_heads: 4, num_key_value_heads: 2, head_dim: 16 },
  });
  const plain = await openTestPolicy(files, {}, { engine: await openTestEngine({ device: "cpu" }) });
  const engine = new LocalEngine(new TorchBackend({ ...CPU, computeCapability: 9 }), { precision: "f16" });
  return { plain, hopper: await openTestPolicy(files, {}, { engine, sizes: { maxLanes: 128, packTokens: 2048 } }) };
}

test("a batch that shrinks from 70 sequences to 1 needs few graphs, and agrees with the trainer", async () => {
  const { plain, hopper } = await openPolicies();
  const requests = [
    [50, 6],
    [15, 12],
    [4, 20],
    [1, 40],
  ].map(([count, maxTokens], i) => ({
    prefix: createRandomTokens(30 + 120 * i, i),
    seeds: range(count),
    maxTokens,
    stops: [],
    temperature: 1,
  }));
  for (const [i, continuations] of (await hopper.sample(requests)).entries()) {
    expect(await getMaxLogprobDifference(plain, requests[i], continuations)).toBeLessThan(0.02);
  }
  expect([counts.captures, counts.replays]).toEqual([4, 35]);
});

test("a long group gives the same gradient through length buckets", async () => {
  const batch = range(2).map((i) => createSequence(createRandomTokens(203), createRandomTokens(1801, i + 1)));
  const gradients = [];
  for (const policy of Object.values(await openPolicies())) {
    await policy.backward(batch, (sequence, index) => Math.cos(sequence + index));
    gradients.push(flattenRows(Object.values(await readGradients(policy))));
  }
  // The self-test makes two calls.
  expect(counts.sequences).toBeGreaterThan(2);
  expect(getRelativeError(gradients[1], gradients[0])).toBeLessThan(0.01);
});

test("the self-test accepts a correct kernel, and rejects one that reads past a segment's keys", async () => {
  await openTestEngine({ device: "cpu" });
  expect(passesFlashSelfTest(CPU)).toBe(true);
  faults.ignoresKeyLengths = true;
  expect(passesFlashSelfTest(CPU)).toBe(false);
});
