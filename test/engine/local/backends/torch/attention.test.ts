// The fused kernels against attention from plain operators, which the reference tests check against transformers.
import { expect, test } from "vitest";
import {
  attendInBuckets,
  shouldUseBuckets,
} from "../../../../../src/engine/local/backends/torch/attention/bucketed.ts";
import { attendPortably } from "../../../../../src/engine/local/backends/torch/attention/portable.ts";
import { createCausalSegments } from "../../../../../src/engine/local/backends/torch/attention/segments.ts";
import { isCudnnUsable, selectPassAttention } from "../../../../../src/engine/local/backends/torch/attention/select.ts";
import { withScope } from "../../../../../src/engine/local/backends/torch/runtime/scope.ts";
import { download, upload } from "../../../../../src/engine/local/backends/torch/runtime/transfer.ts";
import { computeOffsets, sum } from "../../../../../src/util/numbers.ts";
import { createRandom, sampleGaussian } from "../../../../../src/util/random.ts";
import { getRelativeError, openTestEngine } from "../../helpers.ts";

const { device } = (await openTestEngine()).backend;
const HEAD_DIM = 64;

/** Compares the output and the three gradients. Each pair is a segment's number of queries and of keys. */
function expectPortableResults(pairs, dtype, tolerance, attend) {
  const [queryLengths, keyLengths] = [0, 1].map((i) => pairs.map((pair) => pair[i]));
  const random = createRandom(...pairs.flat());
  const createRows = (lengths, headCount) => {
    const values = Float32Array.from({ length: sum(lengths) * headCount * HEAD_DIM }, () => sampleGaussian(random));
    return upload(device, values, dtype).view(-1, headCount, HEAD_DIM);
  };
  withScope(() => {
    const segments = createCausalSegments(device, computeOffsets(queryLengths), computeOffsets(keyLengths));
    const inputs = [createRows(queryLengths, 4), createRows(keyLengths, 2), createRows(keyLengths, 2)];
    const gradient = createRows(queryLengths, 4);
    const [actual, expected] = [attend, attendPortably].map((kernel) => {
      const { output, backward } = kernel(...inputs, segments);
      return [output, ...backward(gradient, ...inputs, output)].map(download);
    });
    for (const [i, values] of actual.entries()) expect(getRelativeError(values, expected[i])).toBeLessThan(tolerance);
  });
}

test("padding segments to buckets changes neither outputs nor gradients", () => {
  const attendToSequence = (query, key, value) => {
    const offsets = [0, query.shape[0]];
    return attendPortably(query, key, value, createCausalSegments(device, offsets, offsets));
  };
  const pairs = [
    [512, 512],
    [300, 530],
    [3, 3],
  ];
  expectPortableResults(pairs, "f32", 1e-5, (...args) => attendInBuckets(attendToSequence, ...args));
});

test.runIf(device.kind === "cuda").each([
  [
    [
      [1, 1],
      [70, 200],
      [130, 130],
    ],
    false,
  ],
  [[[2048, 2048]], true],
  [
    [
      [3000, 3500],
      [4000, 4000],
      [4, 4],
    ],
    true,
  ],
])("the GPU's kernels agree on %j", (pairs, usesBuckets) =>
  expectPortableResults(pairs, "bf16", 0.01, (query, key, value, segments) => {
    expect(shouldUseBuckets(segments)).toBe(usesBuckets);
    return selectPassAttention({ device, precision: "bf16", config: { headDim: HEAD_DIM } }, segments)(
      query,
      key,
      value,
    );
  }),
);

test.runIf(Math.floor(device.computeCapability) === 9)("cuDNN's attention is in use on Hopper", () => {
  expect(isCudnnUsable(device)).toBe(true);
});
